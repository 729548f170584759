"""A browser with no network, small runs, and a made-up sweep that has every optional part."""

import itertools
import json
import shutil
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zarr

import headrace
from headrace.engine.metrics.record import STAGES, Span
from headrace.report import write_report, write_trace
from headrace.units import GiB, MiB


@dataclass
class Seen:
    page: object
    faults: list = field(default_factory=list)
    """Console errors, exceptions, dialogs and requests."""

    def text(self, selector="main"):
        return "\n".join(self.page.locator(selector).all_text_contents())

    def traces(self, kind):
        return self.page.evaluate("kind => document.querySelector(`[data-kind=${kind}] .plot`).data", kind)

    def drawn(self):
        """The kinds of the charts that have a line, a marker or an image."""
        charts = self.page.locator(".chart:has(.cartesianlayer :is(.js-line, .point, image))")
        return charts.evaluate_all("charts => charts.map((chart) => chart.dataset.kind)")


@pytest.fixture(scope="module")
def browser():
    """Playwright runs an event loop on this thread, so it must end before other modules' tests begin."""
    playwright = pytest.importorskip("playwright.sync_api")
    path = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    with playwright.sync_playwright() as driver:
        try:
            launched = driver.chromium.launch(executable_path=path, args=["--no-sandbox"])
        except playwright.Error:
            pytest.skip("needs Chromium: apt-get install chromium, or playwright install chromium")
        yield launched
        launched.close()


@pytest.fixture
def look(browser):
    """Draws a folder's report and opens it. The test fails on any error, dialog or request."""
    context, opened = browser.new_context(offline=True), []
    context.set_default_timeout(120_000)

    def look(out, width=1280, **options):
        url, seen = write_report(out, **options).as_uri(), Seen(context.new_page())
        page, note = seen.page, seen.faults.append
        page.on("console", lambda message: message.type in ("error", "warning") and note(message.text))
        page.on("pageerror", note)
        page.on("dialog", lambda dialog: (note(dialog.message), dialog.dismiss()))
        page.on(
            "request", lambda request: request.url.startswith((url, "data:", "blob:")) or note(request.url)
        )
        page.set_viewport_size({"width": width, "height": 900})
        page.goto(url)
        page.wait_for_selector("body[data-drawn]")
        opened.append(seen)
        return seen

    yield look
    context.close()
    assert [seen.faults for seen in opened] == [[]] * len(opened)


@pytest.fixture
def store(tmp_path):
    zarr.create_array(tmp_path / "values.zarr", data=np.arange(240.0).reshape(60, 4), chunks=(10, 4))
    return tmp_path / "values.zarr"


@pytest.fixture
def ran(store, tmp_path):
    """The folder of a small finished run."""
    return headrace.run("stats", store, tmp_path / "out", device="cpu", batch_size=10).out


@pytest.fixture
def edit():
    """Changes keys of a JSON file."""
    return lambda path, **changes: path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.fixture
def swept(tmp_path):
    """Writes a sweep on two GPUs. `name` stands wherever text may come from a user."""

    def swept(name="made-up", out=tmp_path / "sweep", **changes):
        out.mkdir(exist_ok=True)
        trials = _trials(name)
        (out / "tuning.json").write_text(json.dumps(_tuning(name, len(trials)) | changes))
        pq.write_table(pa.Table.from_pylist(trials), out / "trials.parquet")
        spans = [Span("read", name, 10 + i / 100, 10.008 + i / 100, 0, i, MiB) for i in range(20)]
        write_trace(out, {name: spans, "second": [Span("compute", "lane 0", 10.1, 10.2, 1, 0, 0)]})
        return out

    return swept


def _trials(name):
    def trial(batch_mib, prefetch, readers, decode, gigabytes, phase="search", status="ok"):
        return {
            **{"batch_bytes": batch_mib * MiB, "prefetch": prefetch, "readers": readers, "workers": 2},
            "batch_size": f"{batch_mib}MiB",
            **{"decode": decode, "phase": phase, "status": status, "detail": "", "reason": name},
            **{"bytes_per_second": gigabytes and gigabytes * 1e9, "bottleneck": gigabytes and "read"},
            **{f"{kind}_host_bytes": readers * 32 * MiB for kind in ("peak", "planned")},
            **{f"{kind}_device_bytes": (prefetch + 1) * batch_mib * 6 * MiB for kind in ("peak", "planned")},
        }

    grid = itertools.product((64, 256), (2, 4), (4, 8))
    trials = [
        trial(256, 0, 1, "host", 2, "baseline"),
        *(trial(*point, "device", point[0] / 16 + point[1] + point[2]) for point in grid),
        trial(256, 8, 8, "host", 7, status="dropped"),
        trial(4096, 4, 8, "device", None, status="out_of_memory"),
        trial(256, 4, 8, "device", 33, "repeat"),
        trial(256, 4, 8, "device", 30, "confirm"),
    ]
    return [{"trial": number} | row for number, row in enumerate(trials)]


def _measured(name):
    stage = {"seconds": 0.4, "median_seconds": 0.01, "p95_seconds": 0.02, "variation_share": 1 / 8}
    stages = dict.fromkeys(STAGES, stage)
    nvml = {"utilization_percent": 61, "sm_clock_mhz": 1980, "power_watts": None, "throttling": ["power cap"]}
    workers = [
        {"name": f"{name}:{i}", "device": f"cuda:{i}", "parts": 4, "input_bytes": 4 * GiB, "nvml": nvml}
        | {"bytes_per_second": rate, "stages": stages, "waits": {"read": 0.3}, "busy_share": 0.5}
        for i, rate in enumerate((20e9, 10e9))
    ]
    held = {"read": 0.18, "decode": 0.06, "upload": 0.03, "compute": 0.02, "write": 0, "overhead": 0.01}
    return {
        **{"input_bytes": 8 * GiB, "limiting_seconds": held, "stages": stages, "varying_stage": "read"},
        **{"workers": workers, "imbalance": 4 / 3, "parallel_efficiency": 0.9},
    }


def _tuning(name, trial_count):
    best = {"batch_size": "256MiB", "prefetch": 4, "readers": 8, "workers": 2, "decode": "device"}
    serial = best | {"prefetch": 0, "readers": 1, "workers": 1, "decode": "host"}
    steps = [
        {"workers": count, "bytes_per_second": 20e9 * gain, "speedup": gain, "efficiency": gain / count}
        for count, gain in ((1, 1), (2, 1.5))
    ]
    kernel = {"name": name, "launches": 3, "seconds": 1e-3, "instructions": 10**7, "dram_bytes": GiB}
    kernel |= {"flops_per_byte": 2.5, "flops_per_second": 5e12, "memory_percent": 70, "bound": "memory"}
    card = {"device": "cuda:0", "name": name, "peak_flops": 60e12, "peak_bytes_per_second": 3e12}
    sides = [{"label": "pinned", "bytes_per_second": 50e9}, {"label": "pageable", "bytes_per_second": 7e9}]
    return {
        **{
            "format": 1,
            "status": "complete",
            "written": "2000-01-01T00:00:00+00:00",
            "store": f"/data/{name}",
        },
        **{"workloads": [{"name": "rmsd", "params": {name: name}}], "warnings": [name], "passes": []},
        "hardware": {"device": "Made-up GPU", "devices": ["cuda:0", "cuda:1"], "cores": 16},
        **{
            "versions": {"headrace": "0.1.0"},
            "device_reason": "asked for",
            "budget_seconds": 60,
            "seconds": 21,
        },
        **{"startup_seconds": 2, "lock_wait_seconds": 0, "trials_total": trial_count, "trials_resumed": 0},
        **{"best": best, "bytes_per_second": 30e9, "spread": 0.03, "bottleneck": "read", "ties": []},
        **{"verdict": f"Reading {name} is the limit.", "command": f"headrace run rmsd '{name}' --prefetch 4"},
        **{"baseline": {"settings": serial, "bytes_per_second": 2e9}, "serial_speedup": 15, "untimed": 0},
        **{"default": {"settings": best | {"readers": 4}, "bytes_per_second": 20e9}, "beats_default": True},
        **{"default_bytes_per_second": 20e9, "speedup": 1.5, "speedup_uncertainty": 0.07, "payback_runs": 3},
        **{"defaults_are_fine": False, "command_kind": "direct", "command_seconds": 1800},
        "vary": [
            {"params": {name: value}, "bytes_per_second": rate, "speedup": rate / 30e9, "detail": ""}
            | {"max_error": error, "finite": error is not None}
            for value, rate, error in (("full", 30e9, 0), ("half", 45e9, 0.002), ("tiny", 60e9, None))
        ],
        "largest_batch_bytes": 256 * MiB,
        "prediction": {"seconds": 1700, "input_bytes": 50_000 * GiB, "basis": "From a sample."},
        "advice": [
            {"kind": "storage", "text": f"Move {name}.", "gain": 1.6, "basis": "bound", "command": name}
        ],
        "measured": _measured(name),
        "diagnosis": {
            "ceilings": {"read": 33e9, "decode": 90e9, "upload": 70e9, "compute": 2000e9, "write": None},
            "resident_bytes_per_second": 900e9,
            "link": {"limit_bytes_per_second": 50e9, "used_bytes_per_second": 20e9},
            "comparisons": [{"name": "pinned", "title": "Pinned against pageable memory", "sides": sides}],
            "cache": {
                "measured": "cached",
                "expected": "cached",
                "text": "The store fits in the page cache.",
            },
        },
        "scaling": {"strong": steps, "weak": steps},
        "counters": {"devices": [card | {"kernels": [kernel, {"name": "gather", "flops_per_byte": None}]}]},
    }
