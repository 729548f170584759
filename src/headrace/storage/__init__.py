"""Reading and writing Zarr."""
