"""Where batches are computed: CUDA or the CPU."""
