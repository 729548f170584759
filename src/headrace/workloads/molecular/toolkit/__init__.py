"""What trajectory workloads are made of. `headrace.molecular` exports the public names."""
