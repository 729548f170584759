"""What `rmsd_matrix` and `cluster` share: the RMSD of every frame from every other."""
