"""Tests of the libraries that are put under leases. Spark's workers import some of it too."""
