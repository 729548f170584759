"""Reads from SeaweedFS, a real S3 server, on loopback."""

import select
import socket
import socketserver
import threading
from contextlib import contextmanager

import numpy as np
import pytest
import zarr
from storage.reading import ROUTES, assert_same_bits, read_array, read_group, reader_of
from storage.stores import VALUES, make

import headrace
from headrace.errors import InputError
from headrace.sources.opening import open_source
from support.rasters import write_raster
from support.s3 import KEY, SECRET, bucket, serving_s3

pytestmark = pytest.mark.slow  # The server takes about 15 s to start.

SPARSE = np.where(np.arange(64)[:, None] < 48, np.int32(-1), VALUES)


@pytest.fixture(scope="module")
def endpoint(tmp_path_factory):
    folder = tmp_path_factory.mktemp("weed")
    with serving_s3(folder) as url:
        upload_stores(url, folder)
        yield url


def upload_stores(url, folder):
    store = folder / "store.zarr"
    zarr.create_group(store).create_group("deep")
    make(store / "plain", "blosc-lz4", SPARSE)
    make(store / "deep/sharded", "zstd-crc", SPARSE, shards=(32, 1024))
    for target in (bucket(url, "private"), bucket(url, "public")):
        for file in filter(lambda path: path.is_file(), store.rglob("*")):
            target.put(str(file.relative_to(folder)), file.read_bytes())


@pytest.fixture
def anonymous(endpoint, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", endpoint)
    # Should a change ever ask for a machine's role, the question stays on this server.
    monkeypatch.setenv("AWS_METADATA_ENDPOINT", endpoint)


@pytest.fixture
def owner(anonymous, monkeypatch):
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", KEY)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", SECRET)


@pytest.mark.parametrize("name", ["plain", "deep/sharded"])
def test_every_route_reads_a_private_bucket(owner, name):
    assert open_source("s3://private/store.zarr/").names() == ["deep/sharded", "plain"]
    for route in ROUTES:
        assert_same_bits(read_array("s3://private/store.zarr", route, name), SPARSE)


def test_a_public_bucket_needs_no_credentials_and_a_private_one_asks_for_them(anonymous):
    assert_same_bits(read_array("s3://public/store.zarr", "encoded", "plain"), SPARSE)
    with pytest.raises(InputError, match=r"403.*AWS_ACCESS_KEY_ID"):
        open_source("s3://private/store.zarr")


def test_a_wrong_secret_or_path_is_named(owner, monkeypatch):
    with pytest.raises(InputError, match=r"holds the store 'store\.zarr'"):
        open_source("s3://private")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    with pytest.raises(InputError, match="SignatureDoesNotMatch"):
        open_source("s3://private/store.zarr")


@pytest.mark.parametrize("name", ["a b", "a#b", "a?b", "a%20b", "é+&=[~]"])
def test_keys_may_hold_special_characters(owner, endpoint, tmp_path, name):
    zarr.create_group(tmp_path)
    make(tmp_path / name)
    for file in filter(lambda path: path.is_file(), tmp_path.rglob("*")):
        bucket(endpoint, "private").put(f"{name}/{file.relative_to(tmp_path)}", file.read_bytes())
    url = "s3://private/" + name.replace("%", "%25").replace("?", "%3F")
    assert open_source(url).names() == [name]
    assert_same_bits(read_array(url, "direct"), VALUES)


def test_stamps_and_the_cache_follow_the_etag(owner, endpoint, tmp_path):
    objects, chunk = bucket(endpoint, "private"), np.array([[0, 0]])
    stamps = []
    for values in (VALUES, VALUES + 1):
        local = make(tmp_path / "a", "raw", values, overwrite=True)
        for key in ("zarr.json", "c/0/0"):
            objects.put(f"changing/{key}", (local / key).read_bytes())
        reader = reader_of("s3://private/changing", cache=tmp_path / "cache")
        for _ in range(2):
            data, fetched = read_group(reader, chunk)
            assert (data.tobytes(), fetched.stamps) == (values[:16].tobytes(), reader.stamps(chunk))
        stamps.append(fetched.stamps[0])
    assert stamps[0] != stamps[1]
    assert len(list(tmp_path.rglob("*.chunk"))) == 2


@contextmanager
def counting_proxy(endpoint):
    """Passes connections on to the server. Gives its own URL, and a list of the sizes of all that came back."""
    received = []

    class Relay(socketserver.BaseRequestHandler):
        def handle(self):
            with socket.create_connection(("127.0.0.1", int(endpoint.rpartition(":")[2]))) as server:
                while True:
                    for ready in select.select([server, self.request], [], [])[0]:
                        content = ready.recv(2**16)
                        if not content:
                            return
                        received.append(len(content) * (ready is server))
                        (self.request if ready is server else server).sendall(content)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Relay) as proxy:
        proxy.daemon_threads = True
        threading.Thread(target=proxy.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{proxy.server_address[1]}", received
        proxy.shutdown()


def test_cogs_are_read_by_ranges(owner, endpoint, tmp_path, monkeypatch):
    pytest.importorskip("rasterio")
    tifffile, tile_bytes = pytest.importorskip("tifffile"), 0
    values = np.random.default_rng(0).integers(1, 4000, (2, 1024, 1536), "u2")
    for day, scene in enumerate(values, start=1):
        path = write_raster(tmp_path / f"v_2020010{day}.tif", scene, "COG", compress="deflate", blocksize=256)
        bucket(endpoint, "private").put(f"scenes/{path.name}", path.read_bytes())
        with tifffile.TiffFile(path) as tiff:
            tile_bytes += sum(tiff.pages.first.databytecounts)
    with counting_proxy(endpoint) as (url, received):
        monkeypatch.setenv("AWS_ENDPOINT_URL", url)
        source = open_source("s3://private/scenes")
        assert sum(received) < 0.06 * 2 * path.stat().st_size

        received.clear()
        assert_same_bits(
            source.read(source.variable(), np.s_[1, 300:310, 600:610]), values[1, 300:310, 600:610]
        )
        assert 0.7 < sum(received) / values[0, :256, :256].nbytes < 1

        received.clear()
        result = headrace.run(
            "stats", "s3://private/scenes", tmp_path / "out", device="test", decode="device"
        )
        assert result.table()["sum"].to_pylist() == [values.sum()]
        # Each tile once, and none of the overviews. The first file's head tells the kind of source.
        assert tile_bytes < sum(received) < tile_bytes + 300_000 < 0.85 * 2 * path.stat().st_size
