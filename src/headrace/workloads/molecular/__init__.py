"""Workloads for trajectories and compound libraries."""
