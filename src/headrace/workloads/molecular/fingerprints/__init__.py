"""What the workloads on fingerprints share."""
