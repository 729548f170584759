import json
import shlex
import subprocess
import sys

import pytest
from markdown_it import MarkdownIt

import headrace
from headrace.errors import InputError, WorkloadError
from headrace.report import summary, write_report
from headrace.workloads.general.stats import Stats

MARKDOWN = MarkdownIt("commonmark").enable(["table", "strikethrough"])


def test_a_run_gives_its_verdict_its_step_times_and_its_files(ran):
    write_report(ran)
    text, card = summary(ran), json.loads((ran / "run.json").read_text())
    assert text.startswith("## stats on values.zarr\n")
    assert f"Limited by: **{card['bottleneck']}**" in text
    assert all(f"\n| {step} |" in text for step in ("Load", "Transfer", "Kernel", "Gather"))
    assert f"- `{ran}/stats.parquet`\n- `{ran}/report.html`" in text


def test_a_sweep_gives_the_command_the_prediction_and_the_best_trials_by_their_median(swept):
    text = summary(swept(), price_per_hour=3)
    assert "```sh\nheadrace run rmsd 'made-up' --prefetch 4\n```" in text
    assert "Speed-up: **1.50× ± 0.07** (over the defaults, 20 GB/s)" in text
    assert "Whole command: **30 min** (predicted for all 48.83 TiB, with --direct)" in text
    assert "Pays after: **3 runs**" in text
    assert "| half | 1.5× | 0.002 | 45 GB/s |" in text
    assert "Predicted cost: **1.50**" in text
    assert "| --- | --: | --: |\n| 256 MiB | 4 | 8 | 2 | device | 30 GB/s | 3 |\n| 256 MiB | 2 | 8 |" in text
    assert "Move made-up. (up to 1.6× as fast)" in text
    assert "largest batch that fitted in memory was 256 MiB" in text


def test_an_older_sweeps_speed_up_over_serial_does_not_pass_for_one_over_the_defaults(swept):
    path = swept() / "tuning.json"
    card = json.loads(path.read_text())
    newer = ("default_", "defaults_", "speedup_", "serial_", "payback", "command_", "vary")
    path.write_text(
        json.dumps({key: card[key] for key in card if not key.startswith(newer)} | {"speedup": 15})
    )
    text = summary(path.parent)
    assert "Speed-up: **1.50×** (over the defaults" in text
    assert "Predicted time: **28.3 min**" in text
    assert "Defaults" in write_report(path.parent).read_text()


def test_a_sweep_remembers_its_price_until_another_is_given(swept):
    out = swept(
        prediction={"seconds": 0.9, "input_bytes": 1, "price_per_hour": 2, "basis": ""}, command_seconds=0.9
    )
    assert "**0.0005** (at 2.00 an hour)" in summary(out)
    assert "**0.001** (at 4.00 an hour)" in summary(out, 4)


@pytest.mark.parametrize("price", [-1, float("nan"), float("inf")])
def test_a_senseless_price_is_refused(swept, price):
    with pytest.raises(InputError, match="price per hour cannot be"):
        write_report(swept(), price)


def test_a_run_borrows_figures_only_from_a_sweep_of_the_same_job(ran, swept):
    swept(out=ran)
    assert "Speed-up" not in summary(ran)
    assert "This earlier sweep (complete) was of rmsd on made-up" in summary(ran)
    card = json.loads((ran / "run.json").read_text())
    swept(out=ran, **{key: card[key] for key in ("store", "workloads", "hardware")})
    assert "Speed-up when tuned: **1.50× ± 0.07**" in summary(ran)
    assert "(28.3 min predicted when tuned)" in summary(ran)


def test_a_later_sweep_leads_and_the_results_stay_listed(ran, swept):
    text = summary(swept(out=ran, written="2999-01-01T00:00:00+00:00"))
    assert text.startswith("## rmsd on made-up\n\nReading made-up is the limit.")
    assert "stats.parquet" in text


@pytest.mark.parametrize(
    ("error", "ending"), [(ValueError, "failed"), (KeyboardInterrupt, "was interrupted")]
)
def test_a_run_that_did_not_finish_says_so_and_claims_no_results(store, tmp_path, error, ending):
    class Broken(Stats):
        def finish(self, merged, plan, source):
            raise error("no luck")

    with pytest.raises((WorkloadError, KeyboardInterrupt)):
        headrace.run(Broken, store, tmp_path / "out", device="cpu")
    for text in (summary(tmp_path / "out"), write_report(tmp_path / "out").read_text()[:100_000]):
        assert f"The run {ending}." in text
        assert ("no luck" in text) == (error is ValueError)
        assert "broken.parquet" not in text


def test_an_unfinished_sweep_shows_the_trials_that_it_has(swept):
    path = swept() / "tuning.json"
    card = json.loads(path.read_text())
    early = list(card)[: list(card).index("best")]
    path.write_text(json.dumps({key: card[key] for key in early} | {"status": "interrupted"}))
    assert "The sweep was interrupted." in summary(path.parent)
    assert "| 30 GB/s | 3 |" in summary(path.parent)
    assert 'data-kind="throughput"' in write_report(path.parent).read_text()


@pytest.mark.parametrize(
    "name", ["<img src=x>", "*a* _b_ [c](d) ![e](f) ~~g~~ &amp; a|b \\", "- a\n# b\n```\n> c", "1. a", "``a"]
)
def test_users_text_stays_text_in_markdown(swept, name):
    def shape(text):
        return [(token.type, [own.type for own in token.children or []]) for token in MARKDOWN.parse(text)]

    command = shlex.join(["headrace", "run", name])
    plain, text = shape(summary(swept())), summary(swept(name, command=command))
    tokens = MARKDOWN.parse(text)
    assert shape(text) == plain
    assert tokens[4].children[0].content == f"Reading {' '.join(name.split())} is the limit."
    assert shlex.split(next(token.content for token in tokens if token.type == "fence"))[2] == name


def test_control_characters_never_reach_the_terminal(swept):
    text = summary(swept("a\x1b[2J\x9b\rb"))
    assert all(line.isprintable() for line in text.split("\n"))


def test_warnings_can_be_left_to_the_caller(swept):
    assert "### Warnings" in summary(swept())
    assert "### Warnings" not in summary(swept(), warnings=False)


@pytest.mark.parametrize("draw", [summary, write_report])
@pytest.mark.parametrize(
    ("content", "complaint"),
    [(None, "neither run.json nor tuning.json"), ("{", "Cannot read"), ('{"format": 1}', "lacks 'status'")],
)
def test_a_folder_without_a_sound_card_is_refused(tmp_path, draw, content, complaint):
    if content:
        (tmp_path / "run.json").write_text(content)
    with pytest.raises(InputError, match=complaint):
        draw(tmp_path)
    assert not (tmp_path / "report.html").exists()


def test_a_report_imports_no_slow_library(ran, swept):
    slow = "{'plotly', 'xarray', 'pandas', 'prefect', 'numba'}"
    code = f"import sys, headrace.report as r; r.write_report(sys.argv[1]); print({slow} & set(sys.modules))"
    done = subprocess.run([sys.executable, "-c", code, swept(out=ran)], capture_output=True, text=True)
    assert done.stdout == "set()\n", done.stderr
