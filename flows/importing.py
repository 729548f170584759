"""The flow that turns files into a store."""

from typing import Annotated, Any

from prefect.context import FlowRunContext
from pydantic import WithJsonSchema

from headrace import tasks
from headrace.flows.declaring import served_flow
from headrace.flows.form import Text, TextOrList
from headrace.tasks.importing import KINDS
from headrace.tasks.naming import short_name

Kind = Annotated[str, WithJsonSchema({"type": "string", "enum": list(KINDS)})]


def _name_of_run() -> str:
    context = FlowRunContext.get()
    assert context is not None and context.parameters is not None  # noqa: PT018
    return f"import to {short_name([str(context.parameters['out'])])}"


@served_flow("headrace-import", watched="import_files", name_of_run=_name_of_run)
def import_flow(
    kind: Kind, files: TextOrList, out: Text, options: dict[str, Any] | None = None
) -> dict[str, Any]:
    """Import files as a Zarr store, as `headrace import` does.

    Args:
        kind: trajectory, molecules or raster.
        files: A path, or a list of them.
        out: The path of the new store.
        options: The importer's own keywords, such as topology, select or overwrite.

    Returns:
        The importer's summary. Its `store` is the path of the new store.

    Raises:
        InputError: The files or an option are refused, or something at `out` would be lost.

    Example:
        store = import_flow("trajectory", "md.xtc", "md.zarr", {"topology": "md.tpr"})["store"]
    """
    return tasks.import_files(kind, files, out, options)
