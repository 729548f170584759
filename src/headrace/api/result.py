"""What a run leaves behind."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from headrace.engine.resume.folder import CARD, read_json
from headrace.errors import InputError, choices

if TYPE_CHECKING:
    import pyarrow
    import xarray


@dataclass(frozen=True)
class Result:
    """A run's folder and card. `run` returns one, and `Result.open` finds one again."""

    out: Path
    card: dict[str, Any] = field(repr=False)
    """The content of `run.json`."""

    @classmethod
    def open(cls, out: str | Path) -> "Result":
        """Open the result of an earlier run.

        Args:
            out: The run's folder.

        Returns:
            The result. Its card's `status` says whether the run is complete.

        Raises:
            InputError: The folder has no readable run card.

        Example:
            print(headrace.Result.open("results").card["status"])
        """
        out = Path(out).expanduser().absolute()
        card = read_json(out / CARD)
        if card is None:
            raise InputError(f"{out} has no {CARD}. Give the folder that a run had as --out.")
        return cls(out, card)

    def table(self, workload: str | None = None) -> "pyarrow.Table":
        """Read a workload's table.

        Args:
            workload: Its name, which may be left out where only one workload gave a table. A further table
                goes by `<workload>.<name>`, such as `hbonds.pairs`.

        Returns:
            The whole table, in memory.

        Raises:
            InputError: The run is unfinished, or has no such table.

        Example:
            frames = result.table("rmsd").to_pandas()
        """
        import pyarrow.parquet

        return pyarrow.parquet.read_table(self._path(workload, ".parquet"))

    def dataset(self, workload: str | None = None) -> "xarray.Dataset":
        """Open a workload's arrays.

        Args:
            workload: Its name, which may be left out where only one workload gave arrays.

        Returns:
            The arrays with their coordinates and CRS. Values are read when they are used.

        Raises:
            InputError: The run is unfinished, or has no such arrays.

        Example:
            slope = result.dataset("trend")["slope"]
        """
        import xarray

        dataset: xarray.Dataset = xarray.open_zarr(self._path(workload, ".zarr"), decode_coords="all")
        return dataset

    def _path(self, workload: str | None, suffix: str) -> Path:
        if self.card["status"] != "complete":
            raise InputError(
                f"The run in {self.out} is {self.card['status']}. Run the same job again to finish it."
            )
        files = [file for each in self.card["workloads"] for file in each["results"]]
        names = [file.removesuffix(suffix) for file in files if file.endswith(suffix)]
        main_names = [each["name"] for each in self.card["workloads"] if each["name"] in names] or names
        if workload is None and len(main_names) == 1:
            workload = main_names[0]
        if workload not in names:
            raise InputError(
                f"Say which {suffix} result of {self.out} to open. {choices(workload or '', names)}"
            )
        return self.out / f"{workload}{suffix}"
