"""Reading the results that lie in a bucket."""

from typing import Any

from headrace.buckets.client import Bucket
from headrace.errors import InputError
from headrace.storage.objects.connections import connect
from headrace.storage.objects.locations import child
from headrace.urls import Location


def read_table(url: Location, name: str) -> Any:
    """The Parquet file of that name, or the folder of such files, as one table."""
    import pyarrow
    import pyarrow.parquet

    bucket = Bucket(url.reveal())
    found = [bucket.read(key) for key in sorted(bucket.listing([name]))]
    tables = [pyarrow.parquet.read_table(pyarrow.BufferReader(each.content)) for each in found if each]
    if not tables:
        raise InputError(f"{child(url, name)} has been removed. Run the same job again to write it.")
    return pyarrow.concat_tables(tables)


def zarr_store(url: Location, name: str) -> Any:
    from zarr.storage import ObjectStore

    return ObjectStore(connect(child(url, name).reveal()), read_only=True)
