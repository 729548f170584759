"""SeaweedFS, a real S3 server, on loopback."""

import json
import shutil
import socket
import subprocess
import time
from contextlib import ExitStack, contextmanager

import pytest
from obstore.exceptions import BaseError
from obstore.store import S3Store

KEY, SECRET = "dummy-key", "dummy-secret"
IDENTITIES = [
    {
        "name": "owner",
        "credentials": [{"accessKey": KEY, "secretKey": SECRET}],
        "actions": ["Admin", "Read", "Write"],
    },
    {"name": "anonymous", "actions": ["Read:public", "List:public"]},
]


def free_ports(count):
    with ExitStack() as stack:
        return [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)
        ]


def bucket(endpoint, name):
    options = {"allow_http": True, "timeout": "60s"}
    keys = {"access_key_id": KEY, "secret_access_key": SECRET}
    return S3Store(name, endpoint=endpoint, client_options=options, retry_config={"max_retries": 0}, **keys)


@contextmanager
def serving_s3(folder):
    """Yields the address of a server that has the bucket `private`."""
    if not shutil.which("weed"):
        pytest.skip("needs `weed` on PATH; conda-forge's seaweedfs package has it")
    (folder / "s3.json").write_text(json.dumps({"identities": IDENTITIES}))
    names = [f"{part}.port{kind}" for part in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")]
    ports = dict(zip(names, free_ports(len(names)), strict=True))
    command = ["weed", "server", "-s3", "-s3.config=s3.json", "-dir=.", "-master.telemetry=false"]
    command += ["-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-s3.ip.bind=127.0.0.1", "-s3.port.iceberg=0"]
    command += ["-master.volumeSizeLimitMB=8", "-volume.max=40", "-volume.minFreeSpace=0"]
    command += ["-master.raftHashicorp", "-master.electionTimeout=1s"]
    command += [f"-{name}={port}" for name, port in ports.items()]
    with (
        (folder / "log").open("w") as log,
        subprocess.Popen(command, cwd=folder, stdout=log, stderr=log) as weed,
    ):
        try:
            url = f"http://127.0.0.1:{ports['s3.port']}"
            _await_server(url, folder, weed)
            yield url
        finally:
            weed.kill()


def _await_server(url, folder, weed):
    deadline = time.monotonic() + 90
    while True:
        try:
            bucket(url, "private").put("ready", b"yes")  # The first write makes the bucket.
            break
        except (BaseError, OSError):
            assert weed.poll() is None, (folder / "log").read_text()
            assert time.monotonic() < deadline, (folder / "log").read_text()
            time.sleep(0.1)
