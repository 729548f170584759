"""What the molecular workloads keep for their tables, and whether there is room for it."""
