"""The formulas of `calc`: reading one, and its operations on the host and on a GPU."""
