"""One real Prefect server, on loopback and with a password, for the tests that need any."""

import secrets

import httpx
import pytest

from support.commands import JobFolder, free_port, keep_prefect_out_of_the_users_home, started, until

keep_prefect_out_of_the_users_home()


class Api:
    """The server's records, over plain HTTP."""

    def __init__(self, url, login, home):
        self.url, self.login, self.home = url, login, home
        self.http = httpx.Client(base_url=url, auth=tuple(login.split(":")), timeout=120, trust_env=False)

    def call(self, method, path, **body):
        def served():
            """The server answers 503 while its SQLite file is locked; Prefect's own client asks again too."""
            response = self.http.request(method, path, json=body or None)
            return response.status_code != httpx.codes.SERVICE_UNAVAILABLE and response

        response = until(served).raise_for_status()
        return response.json() if response.content else None

    def answers(self):
        try:
            return self.call("GET", "/health")
        except httpx.TransportError:
            return False

    def latest_run(self):
        return self.call("POST", "/flow_runs/filter", sort="START_TIME_DESC", limit=1, flow_runs=_STARTED)[0]

    def state(self, run, field="state_type"):
        return self.call("GET", f"/flow_runs/{run['id']}")[field]

    def tasks(self, run, count):
        """Each task's name and state, once `count` have ended: they are recorded a little after the flow."""

        def ended():
            found = self.call("POST", "/task_runs/filter", flow_runs={"id": {"any_": [run["id"]]}})
            pairs = [(own["name"].rpartition("-")[0], own["state_type"]) for own in found]
            return (
                len(pairs) >= count
                and all(state not in ("PENDING", "RUNNING") for _, state in pairs)
                and pairs
            )

        return sorted(until(ended))

    def edges(self, run, count):
        """The graph that the user interface draws, as pairs of tasks' names, once `count` tasks have ended."""
        self.tasks(run, count)
        nodes = dict(self.call("GET", f"/flow_runs/{run['id']}/graph-v2")["nodes"])
        assert not any(node["encapsulating"] for node in nodes.values()), "a task is drawn inside another"
        names = {key: node["label"].rpartition("-")[0] for key, node in nodes.items()}
        return {
            (names[parent["id"]], names[key]) for key, node in nodes.items() for parent in node["parents"]
        }

    def events(self, run, prefix, count=1):
        """The run's events whose names begin with `prefix`, once `count` of them are stored."""
        chosen = {"event": {"prefix": [prefix]}, "related": {"id": [f"prefect.flow-run.{run['id']}"]}}

        def stored():
            found = self.call("POST", "/events/filter", filter=chosen)["events"]
            return len(found) >= count and found

        return until(stored)

    def whole_log(self, run):
        """The lines, once the flow's last one is stored."""

        def lines():
            found = self.call("POST", "/logs/filter", logs={"flow_run_id": {"any_": [run["id"]]}})
            of_flow = [line["message"] for line in found if not line["task_run_id"]]
            return any(message.startswith("Finished in state") for message in of_flow) and found

        return until(lines)

    def artifacts(self, run):
        found = self.call("POST", "/artifacts/filter", artifacts={"flow_run_id": {"any_": [run["id"]]}})
        return {own["key"]: own["data"] for own in found}

    def log(self, run):
        found = self.call("POST", "/logs/filter", logs={"flow_run_id": {"any_": [run["id"]]}})
        return "\n".join(own["message"] for own in found)


_STARTED = {"start_time": {"is_null_": False}}


@pytest.fixture(scope="session")
def api(tmp_path_factory):
    home, port = tmp_path_factory.mktemp("server"), free_port()
    command = "-m", "prefect", "server", "start", "--host", "127.0.0.1", "--port", port, "--no-ui"
    login = f"headrace:{secrets.token_hex()}"
    settings = {
        "PREFECT_SERVER_API_AUTH_STRING": login,
        # A busy server can miss a new schedule until its next full round, by default a minute later.
        "PREFECT_SERVER_SERVICES_SCHEDULER_LOOP_SECONDS": 10,
        "PREFECT_SERVER_SERVICES_EVENT_PERSISTER_FLUSH_INTERVAL": 0.5,
        # Prefect rounds this one down to whole seconds, and at zero the server spins on a core.
        "PREFECT_SERVER_SERVICES_TASK_RUN_RECORDER_FLUSH_INTERVAL": 1,
        "PREFECT_SERVER_DEPLOYMENTS_CONCURRENCY_SLOT_WAIT_SECONDS": 1,
        # As in the recipes: a replayed cancellation would end the run's retry.
        "PREFECT_SERVER_EVENTS_MAXIMUM_WEBSOCKET_BACKFILL": "PT0S",
    }
    with started(*command, log=home / "log", PREFECT_HOME=home, **settings) as process:
        records = Api(f"http://127.0.0.1:{port}/api", login, home)
        until(records.answers, process)
        yield records
        records.http.close()


@pytest.fixture
def server(api):
    """The same, as the server of this process's flows."""
    from prefect.settings import PREFECT_API_AUTH_STRING, PREFECT_API_URL, temporary_settings

    from headrace.tasks.declaring import send_records

    with temporary_settings({PREFECT_API_URL: api.url, PREFECT_API_AUTH_STRING: api.login}):
        yield api
        send_records(60)


@pytest.fixture
def job(tmp_path):
    return JobFolder(tmp_path / "job")
