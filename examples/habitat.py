"""headrace run examples/habitat.py:habitat scene.zarr --out habitat -p pixel_metres=10"""

import headrace


@headrace.over_tiles(halo=1, boundary="nearest")
def habitat(
    dem, ndvi, xp, pixel_metres: float = 10.0, weights: tuple[float, float, float] = (-2.0, 5.0, -3.0)
):
    """Habitat suitability, 0 to 1, from a logistic model of greenness and slope. The weights are made up."""
    rise_y, rise_x = dem[2:, 1:-1] - dem[:-2, 1:-1], dem[1:-1, 2:] - dem[1:-1, :-2]
    slope = xp.hypot(rise_y, rise_x) / (2 * pixel_metres)
    logit = weights[0] + weights[1] * ndvi[1:-1, 1:-1] + weights[2] * slope
    return {"suitability": 1 / (1 + xp.exp(-logit))}
