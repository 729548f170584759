"""The parameters of a deployment, as a real server checks them."""

import httpx
import pytest

from headrace import flows
from support.commands import PATIENCE_SECONDS

pytestmark = pytest.mark.timeout(2 * PATIENCE_SECONDS)


@pytest.fixture(scope="module")
def accepts(api):
    deployments = {}
    for name in ("run_flow", "tune_flow"):
        schema = getattr(flows, name).parameters.model_dump_for_openapi()
        flow = api.call("POST", "/flows/", name=f"form-{name}")
        deployments[name] = api.call(
            "POST", "/deployments/", name="form", flow_id=flow["id"], parameter_openapi_schema=schema
        )

    def ask(name, parameters):
        path = f"/deployments/{deployments[name]['id']}/create_flow_run"
        try:
            return bool(api.call("POST", path, parameters=parameters))
        except httpx.HTTPStatusError as refusal:
            (field,) = parameters
            return field not in refusal.response.text

    return ask


@pytest.mark.parametrize("name", ["run_flow", "tune_flow", "import_flow"])
def test_every_parameter_has_a_type_and_a_description(name):
    for field, schema in getattr(flows, name).parameters.properties.items():
        assert schema["description"], field
        assert all("type" in kind for kind in schema.get("anyOf", [schema])), field


def test_the_server_takes_values_as_a_job_file_has_them(accepts):
    shared = {"workload": ["rmsd", "rg"], "store": "a.zarr", "params": {"fit": False}, "cache": "kept"}
    assert accepts("run_flow", shared | {"batch_size": "256MiB", "host_memory": "8GiB", "budget": "5min"})
    assert accepts("run_flow", {"batch_size": 64, "part_size": 4096, "budget": 2.5, "prefetch": None})
    assert accepts("run_flow", {"credentials": {"s3://lab": "secret/lab"}, "overwrite": True})
    assert accepts("run_flow", {"prefetch": "4", "price_per_hour": "2.5", "overwrite": "True", "strict": 0})
    assert accepts("tune_flow", {"prefetch": ["0", 4], "readers": "2"})
    assert accepts(
        "tune_flow", {"batch_size": ["64MiB", 128], "prefetch": [0, 4], "decode": ["host"], "readers": 2}
    )


@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        ("run_flow", {"prefetch": -1}),
        ("run_flow", {"prefetch": "many"}),
        ("run_flow", {"prefetch": [1, 2]}),
        ("run_flow", {"decode": "gpu"}),
        ("run_flow", {"overwrite": "perhaps"}),
        ("run_flow", {"store": 3}),
        ("tune_flow", {"readers": [0, 2]}),
    ],
)
def test_the_server_refuses_a_wrong_value_by_name_before_there_is_a_run(accepts, name, parameters):
    assert not accepts(name, parameters)
