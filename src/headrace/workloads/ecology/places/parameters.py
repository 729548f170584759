"""Types of the parameters that say how to read polygons and points."""

from typing import Annotated, Any

from pydantic import BeforeValidator


def _number_as_text(value: Any) -> Any:
    return str(value) if type(value) is int else value


def _crs_as_text(value: Any) -> Any:
    if type(value) is int:
        return f"EPSG:{value}"
    return value.to_wkt() if hasattr(value, "to_wkt") else value


Name = Annotated[str, BeforeValidator(_number_as_text)]
"""Of a column or a layer. The command line reads one such as 2020 as a number."""
CrsName = Annotated[str, BeforeValidator(_crs_as_text)]
"""Whatever PROJ reads, an EPSG number, or a CRS object."""
