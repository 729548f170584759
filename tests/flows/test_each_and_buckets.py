"""Many stores, and results in a bucket, through the flow."""

import itertools
import json

import pytest
from prefect.blocks.system import Secret

from headrace import flows, tasks
from headrace.errors import HeadraceError
from support.commands import PATIENCE_SECONDS
from support.runs import KINDS, SETTINGS, make_store
from support.s3 import KEY, SECRET, bucket, serving_s3

pytestmark = pytest.mark.timeout(2 * PATIENCE_SECONDS)


def materialised(server, run, count):
    events = server.events(run, "prefect.asset.materialization.succeeded", count)
    return {event["resource"]["prefect.resource.id"] for event in events}


def test_a_store_that_fails_is_named_in_the_event_and_the_next_run_completes(server, tmp_path):
    stores, out = [make_store(tmp_path / f"{name}.zarr") for name in ("a", "b")], tmp_path / "out"
    workloads = [KINDS["table"](), KINDS["array"]()]
    chunk = next(path for path in sorted(stores[1].rglob("c/**/*")) if path.is_file())
    whole = chunk.read_bytes()
    chunk.write_bytes(b"damaged")
    with pytest.raises(HeadraceError, match=r"b\.zarr"):
        flows.run_flow(workloads, stores, out, each=True, **SETTINGS)
    (failed,) = server.events(server.latest_run(), "headrace.run.")
    assert (failed["event"], "b.zarr" in failed["payload"]["error"]) == ("headrace.run.failed", True)

    chunk.write_bytes(whole)
    result = flows.run_flow(workloads, stores, out, each=True, update=True, **SETTINGS)
    assert set(result.table("table")["store"].to_pylist()) == {"a.zarr", "b.zarr"}
    run = server.latest_run()
    assert run["name"] == "table, array on a.zarr and 1 more"
    results = [out / "table.parquet", *out.glob("*/array.zarr")]
    assert len(results) == 3
    assert materialised(server, run, 3) == {f"file://{path}" for path in results}


@pytest.mark.slow
def test_workers_update_a_bucket_from_a_bucket_with_the_keys_of_a_block(server, job, tmp_path, monkeypatch):
    with serving_s3(tmp_path) as endpoint:
        monkeypatch.setenv("AWS_ENDPOINT_URL", endpoint)
        Secret(value={"AWS_ACCESS_KEY_ID": KEY, "AWS_SECRET_ACCESS_KEY": SECRET}).save("s3")
        keywords = {"each": True, "update": True, "credentials": "secret/s3"}
        client, files = bucket(endpoint, "private"), [path for path in job.store.rglob("*") if path.is_file()]
        stores = [f"s3://private/{name}.zarr" for name in "abcd"]
        for store, path in itertools.product(stores, files):
            client.put(f"{store.rpartition('/')[2]}/{path.relative_to(job.store)}", path.read_bytes())
        flows.run_flow(job.file, stores[:2], "s3://private/out", **keywords)
        result = flows.run_flow(job.file, stores, "s3://private/out", workers=2, **keywords)
        assert result.card["parts_resumed"] == result.card["parts_total"] / 2
        with tasks.credentials_from("secret/s3"):
            assert result.table()["total"].to_pylist() == 4 * job.values.sum(axis=1).tolist()
    run = server.latest_run()
    (completed,) = server.events(run, "headrace.run.")
    assert (completed["resource"]["prefect.resource.id"], completed["payload"]["out"]) == 2 * (
        "s3://private/out",
    )
    assert materialised(server, run, 1) == {"s3://private/out/totals.parquet"}
    assert "s3://private/out/totals.parquet" in server.artifacts(run)["headrace-run-summary"]
    assert SECRET not in json.dumps([run, server.whole_log(run), result.card])
