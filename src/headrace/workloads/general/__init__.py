"""Workloads for any array."""
