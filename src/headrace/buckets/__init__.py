"""Results in a bucket: a run works in a folder on its machine, which is kept in step with the bucket."""
