"""Trained models: loading them once, and the `predict` workload."""
