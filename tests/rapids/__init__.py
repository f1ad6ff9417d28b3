"""A stand-in for the RAPIDS Accelerator, and checks against the real one: see docs/rapids.md."""
