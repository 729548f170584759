import json
from dataclasses import dataclass

import pytest

from headrace.cli import main
from headrace.flows import server
from support.commands import JobFolder, keep_prefect_out_of_the_users_home

keep_prefect_out_of_the_users_home()


@dataclass
class Outcome:
    status: int
    out: str
    err: str

    def json(self):
        assert self.status == 0, self.err
        return json.loads(self.out)


@pytest.fixture
def job(tmp_path):
    return JobFolder(tmp_path / "my [red]job")


@pytest.fixture
def cli(capfd, monkeypatch, tmp_path):
    """The command line in this process, where it must not get as far as starting Prefect."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv(
        "PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL", "CRITICAL"
    )  # Or the command would, for good.
    monkeypatch.setattr(server, "preload", lambda *arguments, **options: None)
    monkeypatch.setattr(server, "start", lambda: pytest.fail("Prefect was started"))

    def call(*arguments):
        capfd.readouterr()
        with pytest.raises(SystemExit) as ended:
            main(list(map(str, arguments)))
        return Outcome(ended.value.code, *capfd.readouterr())

    return call
