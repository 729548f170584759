import io
import re
import signal

import pyarrow.parquet
import pytest
from rich.console import Console
from rich.progress import Progress

import headrace
from headrace.cli import terminal
from headrace.cli.flags import parse_params
from headrace.jobfile import Options
from headrace.units import GiB
from support import ROOT
from support.commands import PARTS, PATIENCE_SECONDS, python


def test_json_is_all_that_reaches_standard_output(cli, job):
    outcome = cli("run", job.file, "--direct", "--json")
    assert outcome.json() == job.card()
    assert "planning" in outcome.err
    job.assert_right()


def test_flags_override_the_job_file(cli, job, tmp_path):
    flags = (
        "--out",
        "other",
        "-p",
        "totals.factor=3",
        "--batch-size",
        "1",
        "--prefetch",
        "0",
        "--part-size",
        "8KiB",
    )
    card = cli("run", job.file, *flags, "--direct", "--json").json()
    assert (card["settings"]["prefetch"], card["parts_total"], card["counts"]["batches"]) == (0, 4, 64)
    job.assert_right(tmp_path / "other", factor=3)


def test_a_parameter_is_json_where_it_parses_and_else_text():
    pairs = ["a=[1, 2]", "b=name CA", "c=x=1", "d=", "e=true", 'f="7"', "g=007", "h=NaN"]
    expected = {"a": [1, 2], "b": "name CA", "c": "x=1", "d": "", "e": True, "f": "7", "g": "007", "h": "NaN"}
    assert parse_params(pairs) == expected


def test_a_warning_is_shown_once_and_as_it_was_written(cli, job):
    for _ in range(2):
        outcome = cli("run", job.file, "-p", "trouble=warning", "--direct")
        assert outcome.err == "Warning: Mind [bold]this[/bold].\n"
        assert "Mind" not in outcome.out
        assert "totals.parquet" in outcome.out


def test_a_failure_has_status_1_and_shows_the_users_line_without_a_traceback(cli, job):
    outcome = cli("run", job.file, "-p", "trouble=bug", "--direct")
    assert outcome.status == 1
    assert 'batch["y"]' in outcome.err
    assert "Traceback" not in outcome.err


@pytest.mark.slow
def test_a_sweep_times_every_combination_of_the_comma_lists(cli, job):
    lists = "--batch-size", "1,2", "--prefetch", "0, 1", "--readers", "1"
    card = cli(
        "tune", job.file, *lists, "--budget", "20s", "--price-per-hour", "2", "--direct", "--json"
    ).json()
    trials = pyarrow.parquet.read_table(job.out / "trials.parquet").to_pylist()
    timed = {(row["batch_bytes"], row["prefetch"]) for row in trials}
    assert timed >= {(512, 0), (512, 1), (1024, 0), (1024, 1)}
    assert (card["budget_seconds"], card["prediction"]["price_per_hour"]) == (20, 2)


def test_a_run_tunes_only_while_no_tuning_is_saved(cli, job, tmp_path):
    for out in ("first", "second"):
        assert cli("run", job.file, "--out", out, "--tune", "--budget", "1s", "--direct").status == 0
        job.assert_right(tmp_path / out)
    assert [path.parent.name for path in tmp_path.glob("*/tuning.json")] == ["first"]


def test_a_finished_run_can_be_verified_and_reported_again(cli, job):
    cli("run", "stats", job.store, "--out", job.out, "--direct", "--device", "cpu")
    (job.out / "report.html").unlink()
    assert cli("verify", job.out).status == 0
    assert "stats.parquet" in cli("report", job.out, "--price-per-hour", "3").out
    assert (job.out / "report.html").exists()
    table = pyarrow.parquet.read_table(job.out / "stats.parquet")
    wrong = table.set_column(table.column_names.index("sum"), "sum", [[0.0]])
    pyarrow.parquet.write_table(wrong, job.out / "stats.parquet")
    assert cli("verify", job.out, "--sample", "all").status == 1


@pytest.mark.timeout(PATIENCE_SECONDS)
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM], ids=lambda number: number.name)
def test_a_signal_gives_status_130_and_a_run_that_resumes(cli, job, tmp_path, number):
    with job.half_done("--direct", log=tmp_path / "log") as process:
        process.send_signal(number)
        assert process.wait(PATIENCE_SECONDS) == 130
    assert (tmp_path / "log").read_text().endswith("Interrupted. Run the same command again to resume.\n")
    assert job.card()["status"] == "interrupted"
    job.gate.unlink()
    assert cli("run", job.file, "--direct", "--json").json()["parts_resumed"] >= PARTS // 2
    job.assert_right()


def test_the_rate_and_the_time_left_leave_out_what_an_earlier_run_did(monkeypatch):
    display, clock = Progress(console=Console(file=io.StringIO())), iter([100, 110])
    bar = terminal.Bars(display).bar("Running")
    monkeypatch.setattr(terminal, "monotonic", lambda: next(clock))
    bar(50 * GiB, 100 * GiB)
    bar(60 * GiB, 100 * GiB)
    assert display.tasks[0].fields["words"] == "60 GiB of 100 GiB, 1.07 GB/s, 40 s left"


def test_on_a_terminal_a_command_stays_on_one_line_and_brackets_stay_text(capsys, monkeypatch):
    command = "headrace run stats " + "long/" * 40
    monkeypatch.setattr("sys.stdout.isatty", lambda: True)
    terminal.print_markdown(f"- In `[red]a[/red]` :smile:\n\n  ```sh\n  {command}\n  ```\n")
    shown = capsys.readouterr().out
    assert all(words in shown for words in (command, "[red]a[/red]", ":smile:"))
    assert "```" not in shown


def test_help_loads_nothing_heavy():
    code = (
        "import sys, atexit, headrace.cli; atexit.register(lambda: print(*sys.modules)); headrace.cli.main()"
    )
    words = set(python("-c", code, "--help").stdout.split())
    assert {"demo", "doctor"} <= words
    assert not words & {"numpy", "pydantic", "prefect", "zarr", "rich"}


def test_a_small_direct_run_loads_only_what_it_needs(job):
    code = (
        "import sys, atexit, headrace.cli; atexit.register(lambda: print(*sys.modules)); headrace.cli.main()"
    )
    done = python("-c", code, "run", "stats", job.store, "--out", job.out, "--direct", "--device", "cpu")
    assert (job.out / "stats.parquet").exists()
    assert not set(done.stdout.split()) & {"numba", "pandas", "prefect", "dask", "xarray", "MDAnalysis"}


def test_the_version_is_the_packages(cli):
    assert cli("--version").out == f"headrace {headrace.__version__}\n"


def test_every_setting_is_a_flag_and_every_flag_is_in_the_reference(cli):
    commands = re.findall(r"^  (\w+)  ", cli("--help").out.partition("Commands:")[2], re.MULTILINE)
    commands += [f"import {kind}" for kind in ("trajectory", "molecules", "raster")]
    flags = {
        name: set(re.findall(r"(?<= )--[a-z-]+\b", cli(*name.split(), "--help").out)) for name in commands
    }
    settings = {
        f"--{name.replace('_', '-')}" for name in headrace.Settings.model_fields | Options.model_fields
    }
    assert settings - {"--counters"} <= flags["run"]
    assert settings - {"--tune"} <= flags["tune"]
    reference = (ROOT / "docs" / "cli.md").read_text("utf-8")
    assert not {
        flag for own in flags.values() for flag in own if flag.replace("--no-", "--") not in reference
    }
    assert all(f"headrace {name}" in reference for name in commands)
