"""Partitioning, the memory budget, the pipeline and the ledger."""
