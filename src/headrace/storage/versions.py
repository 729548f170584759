"""The version of each thing that headrace stores. Raising one comes with a tested migration from the last."""

from headrace.errors import InputError

MANIFEST = 3
"""`.headrace/manifest.json`. Format 1 had English phrases as the keys of its identity, and 2 only even parts."""
BASIS = 1
"""`.headrace/parts/basis.json`. With another format, an update computes everything again."""
MARKERS = 2
"""`.headrace/parts`; the manifest holds this number. Format 2 adds arrays in compressed blocks, and reads both."""
STORE_RECORD = 1
"""`.headrace/stores/*.record`, the results of one small store of a run with `each`."""
RUN_CARD = 1
RESULT_NOTE = 1
"""The `headrace` metadata of a result's Parquet file or Zarr store."""
SWEEP = 1
"""`tuning.json`, and `trials.parquet` beside it."""
SAVED_TUNING = 2
"""Format 1 had the manifest's phrases in its key."""
HISTORY = 1
"""A line of `history.jsonl`."""
STORE = 1
"""The `headrace` attribute of a store that was imported or rechunked."""
VERIFICATION = 1
BUCKET_INDEX = 1
"""`.headrace/objects.json` in a bucket."""


def refuse_newer(what: object, found: int, newest: int) -> None:
    if found > newest:
        raise InputError(f"{what} has format {found}, from a newer headrace than this one. Upgrade headrace.")
