"""Where things lie on the Earth: a map's grid, and files of polygons and points."""
