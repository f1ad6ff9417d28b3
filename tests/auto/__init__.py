"""Automatic leases: `mb="auto"`, `autoLease`, and leases in child processes."""
