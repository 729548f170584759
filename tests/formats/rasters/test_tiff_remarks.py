"""What tifffile logs while headrace finds a file's blocks."""

import numpy as np
import pytest

import headrace
from support.rasters import write_raster

pytest.importorskip("rasterio")
pytest.importorskip("tifffile")


@pytest.mark.parametrize("nodata", [-3.4e38, float(np.finfo("f4").min)])
def test_the_usual_nodata_of_floats_is_masked_without_a_remark(nodata, tmp_path, caplog):
    write_raster(tmp_path / "bio.tif", np.array([[1, nodata], [2, 3]], "f4"), nodata=nodata)
    result = headrace.run("stats", tmp_path / "bio.tif", tmp_path / "out", device="cpu")
    assert result.table()["mean"].to_pylist() == [2]
    assert [record.message for record in caplog.records if record.name == "tifffile"] == []
