"""Several executors, applications and GPUs on one host, and hosts with no GPU."""
