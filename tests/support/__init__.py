"""What tests share. Spark's workers import `support.work` too."""
