"""Workloads for satellite and climate cubes."""
