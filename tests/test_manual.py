"""The manual's commands and examples run as they are written, its links hold, and its API reference is current."""

import re
from pathlib import Path

import numpy as np
import pytest
import typer

import headrace
from headrace.cli.app import make_app
from support import ROOT, api_reference, manual
from support.manual import PAGES, SHELLS, blocks

OWN_TESTS = {
    "own-workloads.md": "workloads/own/test_manual.py",
    "models.md": "workloads/models/test_models_manual.py",
    "flows.md": "flows/test_flows.py",
    "buckets.md": "buckets/test_s3_outputs.py",
    **dict.fromkeys(["greening.md", "bioclim.md", "chains.md"], "workloads/ecology/test_chain_guides.py"),
    **dict.fromkeys(["districts.md", "species.md"], "workloads/ecology/test_places_guides.py"),
    **dict.fromkeys(
        ["trajectory-analyses.md", "trajectory-toolkit.md"],
        "workloads/molecular/test_manual_and_benchmark.py",
    ),
}
"""The pages whose blocks other tests run, and hold to independent tools or real servers."""
NOT_RUN_HERE = {
    "pip install": "tests/check_installs.py installs, and calls doctor",
    "make demo": "tests/cli and tests/flows run the demo",
    "python -m benchmarks": "each benchmark has a test at a tiny size",
    **dict.fromkeys(["headrace serve", "prefect ", "dask scheduler"], "tests/flows/test_manuals_servers.py"),
    "sbatch": "tests/run_under_slurm.py",
    "docker ": "it needs a Docker engine",
}
"""Words that mark a block, and what stands in for running it."""


def runnable(page):
    found = [
        ("sh" if language in SHELLS or text.startswith("headrace ") else language, text)
        for language, text in blocks(page)
        if not any(words in text for words in NOT_RUN_HERE)
    ]
    return [(language, text) for language, text in found if language in ("sh", "python")]


def follow(page):
    """Gives the names that its Python blocks define."""
    names = {"headrace": headrace}
    for language, text in runnable(page):
        if language == "python":
            manual.run_python(text, names)
        else:
            # The trajectory guide fetches a large system, for which the small one of the same name stands.
            manual.run_script(re.sub(r'^(DATA=|cp "\$DATA).*', "", text, flags=re.MULTILINE))
    return names


@pytest.mark.slow
@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if page.name not in OWN_TESTS and runnable(page)],
    ids=lambda page: page.name,
)
@pytest.mark.usefixtures("lab")
def test_a_page_can_be_followed(page):
    if page.name == "reports.md":
        headrace.run("rmsd", "adk.zarr", "out")
    before = set(Path().rglob("*"))
    names = follow(page)
    assert all(
        headrace.Result.open(card.parent).card["status"] == "complete" for card in Path().rglob("run.json")
    )
    assert set(Path().rglob("*")) > before or page.name == "reports.md"
    if page.name == "python.md":
        assert (len(names["frames"]), names["frames"]["rmsd"].idxmin()) == (8, 3)
        np.testing.assert_allclose(names["result"].dataset()["slope"], 0.5, rtol=0.01)


def test_the_tests_that_stand_for_a_page_read_it():
    assert [page for page, test in OWN_TESTS.items() if page not in (ROOT / "tests" / test).read_text()] == []


def test_every_command_in_the_manual_has_flags_that_exist():
    """Also those in sentences and tables, and in blocks that are not run."""
    app, checked = typer.main.get_command(make_app(["run", "tune", "serve"])), 0
    for page in PAGES:
        text = page.read_text("utf-8").replace("\\\n", "")
        for inline, line in re.findall(r"`headrace ([a-z][^`\n]*)`|^headrace (\w+ .*)", text, re.MULTILINE):
            command, words = app, (inline or line).split()
            if line and words[0] not in app.commands:  # A sentence that begins with the product's name.
                continue
            while words and hasattr(command, "commands"):
                command = command.commands[words.pop(0)]
            known = {flag for option in command.params for flag in (*option.opts, *option.secondary_opts)}
            assert {word for word in words if word.startswith("--")} <= known, (page.name, inline or line)
            checked += 1
    assert checked > 100


def anchors(page):
    """As GitHub makes them of headings."""
    prose = re.sub(r"^```.*?^```", "", page.read_text("utf-8"), flags=re.DOTALL | re.MULTILINE)
    headings = re.findall(r"^#+ (.*)", prose, re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_link_leads_to_a_file_and_a_heading_and_the_readme_lists_every_page():
    broken, from_readme = [], set()
    for page in PAGES:
        for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", page.read_text("utf-8")):
            file, _, anchor = link.partition("#")
            target = page.parent / (file or page.name)
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append((page.name, link))
            if page == PAGES[0]:
                from_readme.add(target)
    assert broken == []
    assert set(PAGES[1:]) - from_readme == set()


def test_the_api_reference_is_that_of_the_docstrings():
    is_current = api_reference.PAGE.read_text("utf-8") == api_reference.page()
    assert is_current, "run `make api`"
