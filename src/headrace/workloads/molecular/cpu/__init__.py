"""The compiled loops of the trajectory workloads. Each imports Numba, which is slow, so load them on use."""
