"""What the workloads on zones, polygons and points share."""
