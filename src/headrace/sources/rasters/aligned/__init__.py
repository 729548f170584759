"""Putting rasters that lie on unlike grids on one, as the options `align` and `like` ask."""
