"""What a run leaves behind."""

import logging
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from headrace.engine.resume.folder import CARD, ENDINGS, read_json
from headrace.errors import InputError, choices
from headrace.job import bucket_output
from headrace.urls import Location

if TYPE_CHECKING:
    import pyarrow
    import xarray


@dataclass(frozen=True)
class Result:
    """A run's folder and card. `run` returns one, and `Result.open` finds one again."""

    out: Path | Location
    """The folder, or the URL in a bucket."""
    card: dict[str, Any] = field(repr=False)
    """The content of `run.json`."""

    @classmethod
    def open(cls, out: str | Path) -> "Result":
        """Open the result of an earlier run.

        Args:
            out: The run's folder, or its URL in a bucket.

        Returns:
            The result. Its card's `status` says whether the run is complete.

        Raises:
            InputError: The folder has no readable run card.

        Example:
            print(headrace.Result.open("results").card["status"])
        """
        place = bucket_output(out) or Path(out).expanduser().absolute()
        if isinstance(place, Location):
            from headrace.buckets.working_copy import read_card

            card = read_card(place)
        else:
            card = read_json(place / CARD)
        if card is None:
            raise InputError(f"{place} has no {CARD}. Give the folder that a run had as --out.")
        return cls(place, card)

    def table(self, workload: str | None = None) -> "pyarrow.Table":
        """Read a workload's table.

        Args:
            workload: Its name, which may be left out where only one workload gave a table. A further table
                goes by `<workload>.<name>`, such as `hbonds.pairs`.

        Returns:
            The whole table, in memory. After a run with `each`, that of all stores, under a column `store`.

        Raises:
            InputError: The run is unfinished, or has no such table.

        Example:
            frames = result.table("rmsd").to_pandas()
        """
        import pyarrow.parquet

        name = self._file_name(workload, ".parquet")
        if self.card["status"] != "complete":
            logging.getLogger("headrace").warning(
                "%s lacks the stores that failed. %s", name, self.card["error"]
            )
        if isinstance(self.out, Location):
            from headrace.buckets.results import read_table

            return read_table(self.out, name)
        return pyarrow.parquet.read_table(self.out / name)

    def dataset(self, workload: str | None = None, *, store: str | None = None) -> "xarray.Dataset":
        """Open a workload's arrays.

        Args:
            workload: Its name, which may be left out where only one workload gave arrays.
            store: After a run with `each`, whose arrays: a name from the card's `stores`.

        Returns:
            The arrays with their coordinates and CRS. Values are read when they are used.

        Raises:
            InputError: The run is unfinished, or has no such arrays.

        Example:
            slope = result.dataset("trend")["slope"]
        """
        import xarray

        name = self._folder_of(store) + self._file_name(workload, ".zarr")
        if isinstance(self.out, Location):
            from headrace.buckets.results import zarr_store

            place = zarr_store(self.out, name)
        else:
            place = self.out / name
        dataset: xarray.Dataset = xarray.open_zarr(place, decode_coords="all")
        return dataset

    def _folder_of(self, store: str | None) -> str:
        """Where a store's arrays lie inside the output, with a last slash."""
        if "stores" not in self.card:
            if store is not None:
                raise InputError(f"The run in {self.out} was not one with `each`. Leave out store={store!r}.")
            return ""
        entries = {entry["name"]: entry for entry in self.card["stores"]}
        name = next(iter(entries)) if store is None and len(entries) == 1 else store
        if name not in entries:
            raise InputError(f"Say whose arrays to open, with store=NAME. {choices(name or '', entries)}")
        if entries[name]["status"] == "failed":
            raise InputError(f"{name} failed: {entries[name]['error']}")
        return f"{entries[name]['folder']}/"

    def _file_name(self, workload: str | None, suffix: str) -> str:
        if self.card["status"] != "complete" and not self.card.get("joined"):
            raise InputError(
                f"The run in {self.out} {ENDINGS[self.card['status']]}. Run the same job again to finish it."
            )
        if "unfinished_update" in self.card:
            logging.getLogger("headrace").warning("%s", self.card["unfinished_update"]["notice"])
        files = [file for each in self.card["workloads"] for file in each["results"]]
        names = [file.removesuffix(suffix) for file in files if file.endswith(suffix)]
        main_names = [each["name"] for each in self.card["workloads"] if each["name"] in names] or names
        is_a_chain = "chain" in self.card["workloads"][0]
        if workload is None and (len(main_names) == 1 or (main_names and is_a_chain)):
            workload = main_names[-1]
        if workload not in names:
            raise InputError(
                f"Say which {suffix} result of {self.out} to open. {choices(workload or '', names)}"
            )
        return f"{workload}{suffix}"
