"""Tools for testing workloads and the pipeline."""
