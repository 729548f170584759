"""Giving every layer the job's grid, and joining the tiles of one date, before the layers are stacked."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from headrace.errors import InputError
from headrace.formats.places.crs import parse_crs
from headrace.formats.rasters.grids import are_on_one_grid
from headrace.formats.rasters.layers import Layer, RasterFile, files_of
from headrace.formats.rasters.timeline import moment
from headrace.sources.rasters.aligned.lattice import Grid, covering_grid, grid_of_file
from headrace.sources.subsets.box import Box


class Alignment:
    """`place` settles `target` and `grids`, unless there is nothing to align."""

    def __init__(self, method: str, like: Grid | None, box: Box | None) -> None:
        self.method, self._like, self._box = method, like, box
        self.target: Grid
        self.grids: dict[RasterFile, Grid] = {}

    def place(self, layers: Sequence[Layer]) -> list[Layer]:
        """Layers that say that they lie on the target. Each has the real ones as its `tiles`."""
        if self._like is None and are_on_one_grid(layers):
            return list(layers)
        self.grids = {file: grid_of_file(file) for file in files_of(layers)}
        self._check_crs()
        self.target = self._like or self._default_grid(layers)
        self._check_evenness()
        if self._box:
            self.target = self.target.within(self._box)
        plane = dict(zip(self.target.dims, (self.target.y.length, self.target.x.length), strict=True))
        coordinates = self.target.coordinates()
        files = {file: self._on_target(file, plane, coordinates) for file in self.grids}

        # A second layer of one date on the same grid is no tile, and `arrange` says what becomes of it.
        seen: Counter[Any] = Counter()
        mosaics = defaultdict(list)
        for layer in layers:
            step = layer.name, layer.dim, moment(layer.when), *self._other_sizes(layer).items()
            mosaics[step, seen[step, self.grids[layer.file]]].append(layer)
            seen[step, self.grids[layer.file]] += 1
        return [
            replace(
                tiles[0],
                file=files[tiles[0].file],
                sizes=self._other_sizes(tiles[0]) | plane,
                tiles=tuple(tiles),
                warnings=tuple(warning for tile in tiles for warning in tile.warnings),
            )
            for tiles in mosaics.values()
        ]

    def _check_crs(self) -> None:
        named = {str(file.path): grid for file, grid in self.grids.items()}
        named |= {"the grid of `like`": self._like} if self._like else {}
        without = [name for name, grid in named.items() if grid.crs is None]
        if without and len(without) < len(named):
            raise InputError(
                f"There is no CRS in {without[0]}, so it cannot be aligned with rasters that have one. Give it "
                "one, for example with `gdal_edit -a_srs`, or leave it out."
            )

    def _check_evenness(self) -> None:
        if not self.target.is_even:
            raise InputError(
                f"The pixels of {'`like`' if self._like else 'the first scene'} are not evenly spaced, so they "
                "cannot be the grid. Give one that is with -s like=FILE."
            )
        for file, grid in self.grids.items():
            if not grid.is_even and not grid.shares_crs(self.target):
                raise InputError(
                    f"The pixels of {file.path} are not evenly spaced, so its CRS cannot be changed. Give `like` a "
                    "grid in its own CRS, or put it on an even one first, for example with cdo remap."
                )

    def _default_grid(self, layers: Sequence[Layer]) -> Grid:
        """A map without a date, such as the elevation of a continent, does not widen the grid of a series."""
        scenes = [layer for layer in layers if layer.dim == "time"] or layers
        earliest = min(moment(layer.when) for layer in scenes)
        bands = [self.grids[layer.file] for layer in scenes if moment(layer.when) == earliest]
        finest = min(
            (grid for grid in dict.fromkeys(bands) if grid.shares_crs(bands[0])),
            key=lambda grid: float(f"{abs(grid.x.step * grid.y.step):.6g}"),
        )
        return covering_grid(finest, {self.grids[file]: file.path for file in files_of(scenes)})

    def _other_sizes(self, layer: Layer) -> dict[str, int]:
        dims = list(layer.sizes)
        if set(dims[-2:]) != set(self.grids[layer.file].dims):
            raise InputError(
                f"{layer.name!r} in {layer.file.path} has the dimensions {', '.join(dims)}, and the last two are "
                "not those of the map, so it cannot be aligned. Name the others with -s variables=NAME,NAME."
            )
        return {dim: layer.sizes[dim] for dim in dims[:-2]}

    def _on_target(self, file: RasterFile, plane: dict[str, int], coordinates: dict[str, Any]) -> RasterFile:
        kept = {name: c for name, c in file.coordinates.items() if file.plane.keys().isdisjoint(c.dims)}
        return replace(
            file,
            plane=plane,
            coordinates=kept | coordinates,
            crs=parse_crs(self.target.crs) if self.target.crs else None,
            grid_attrs={"GeoTransform": " ".join(map(str, self.target.transform))},
        )
