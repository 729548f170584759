"""Chains: workloads that read the array outputs of those before them."""
