"""`report.html`: one file that needs no network.

Text is rendered here, so it shows without scripts. Charts are drawn in the browser, from embedded JSON.
"""

import functools
import importlib.util
import json
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from headrace.job import bucket_output
from headrace.report.blocks import STAGE_NAMES, Bar, Panel, split_code
from headrace.report.details import card_panels
from headrace.report.folder import Folder, replace_file
from headrace.report.headline import headline
from headrace.report.limits import kernel_panels, limit_panels, worker_panels
from headrace.report.methods import methods_paragraph
from headrace.report.results import result_panels
from headrace.report.stores import side_by_side_panels, store_panels
from headrace.report.sweep import read_trials, sweep_note, sweep_panels, trials_panel
from headrace.report.trace import TRACE
from headrace.storage.objects.locations import child
from headrace.urls import Location

if TYPE_CHECKING:
    import jinja2

PAGE = "report.html"

_HERE = Path(__file__).parent
_SCRIPTS = ("plots.js", "sweep.js", "results.js", "stores.js", "molecular.js", "timeline.js", "page.js")
_BAR_RANGE = 5


@dataclass(frozen=True)
class Section:
    anchor: str
    title: str
    panels: list[Panel]
    note: str = ""


def write_report(
    out: str | Path, price_per_hour: float | None = None, *, thorough: bool = False
) -> Path | Location:
    """Draw the page from the files in `out`, which may be a URL in a bucket.

    Previews read a few megabytes of each result, so that they add little to a run. With `thorough` they read
    up to a few gigabytes.
    """
    url = bucket_output(out)
    if url:
        from headrace.buckets.working_copy import holding

        Folder.open(url)  # Nothing is written under a URL that holds no run.
        with holding(url, must_exist=True) as copy:
            write_report(copy.folder, price_per_hour, thorough=thorough)
            copy.show()
        return child(url, PAGE)
    folder = Folder.open(out)
    top, trace = headline(folder, price_per_hour), _trace(folder)
    findings, engineering = _findings(folder, thorough), _engineering(folder, bool(trace))
    # A later sweep leads, and the results of the run before it follow.
    sections = findings + engineering if folder.latest is folder.run else engineering + findings
    methods = (
        methods_paragraph(folder.run)
        if folder.run.get("status") == "complete" or folder.run.get("joined")
        else ""
    )
    charts = [panel.chart for section in sections for panel in section.panels if panel.chart]
    parts = {"findings": findings, "engineering": engineering, "methods": methods}
    text = _template().render(top=top, **parts).encode(errors="replace")
    data = [*_embedded(b"charts", json.dumps(charts).encode()), *_embedded(b"trace", trace)]
    return replace_file(folder.path / PAGE, [text, *data, _scripts()])


def _embedded(name: bytes, content: bytes) -> list[bytes]:
    """JSON as an element, with no `<` left in it that could end the element."""
    return [
        b'<script type="application/json" id="%b">' % name,
        content.replace(b"<", b"\\u003c"),
        b"</script>\n",
    ]


def _findings(folder: Folder, thorough: bool) -> list[Section]:
    results = (
        side_by_side_panels(folder) if "stores" in folder.run else result_panels(folder, thorough=thorough)
    )
    sections = [
        Section("results", "Results", list(results)),
        Section("stores", "Stores", list(store_panels(folder.run))),
    ]
    return [own for own in sections if own.panels]


def _engineering(folder: Folder, traced: bool) -> list[Section]:
    def section(anchor: str, title: str, panels: Iterable[Panel], note: str = "") -> Section:
        return Section(anchor, title, list(panels), note)

    trials = read_trials(folder)
    sections = [
        section("tuning", "Tuning", sweep_panels(folder, trials), sweep_note(folder) if folder.sweep else ""),
        section("limits", "What limits it", limit_panels(folder)),
        section("workers", "Workers", worker_panels(folder.measured)),
        section("kernels", "Kernels", kernel_panels(folder.sweep)),
        section("timeline", "Timeline", [_timeline(folder)] if traced else []),
        section("trials", "Trials", [trials_panel(trials)] if trials else []),
        section("card", "Run card", card_panels(folder)),
    ]
    return [own for own in sections if own.panels or own.note]


def _trace(folder: Folder) -> bytes:
    """The file as it is, since parsing it would take longer than all the rest."""
    try:
        return (folder.path / TRACE).read_bytes()
    except OSError:
        return b""


def _timeline(folder: Folder) -> Panel:
    caption = (
        "Each row is a thread or a GPU stream, and a lane carries one batch at a time. Drag to zoom, and "
        f"double-click to go back. A long run shows only its start. Perfetto opens `{TRACE}`."
    )
    title = "The run" if folder.run else "The last trial of the best settings"
    return Panel(title, caption, {"kind": "timeline", "stages": list(STAGE_NAMES.items())}, wide=True)


def _full_scale(bars: list[Bar]) -> float:
    """The value that fills a bar. Where the marked bar is far the shortest, the longest ones run off the end."""
    values = [bar.value for bar in bars]
    return min([max(values), *(bar.value * _BAR_RANGE for bar in bars if bar.marked)]) or 1.0


@functools.cache
def _template() -> "jinja2.Template":
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_HERE),
        autoescape=True,
        auto_reload=False,
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.filters |= {"split_code": split_code, "full_scale": _full_scale}
    return environment.get_template("page.html")


@functools.cache
def _scripts() -> bytes:
    """The end of the page. Plotly's script is found without importing its package, which is slow."""
    plotly = importlib.util.find_spec("plotly")
    if plotly is None or plotly.origin is None:
        raise ModuleNotFoundError("No module named 'plotly', which headrace depends on", name="plotly")
    library = (Path(plotly.origin).parent / "package_data" / "plotly.min.js").read_bytes()
    own = b"\n".join((_HERE / name).read_bytes() for name in _SCRIPTS)
    return b'<script>%b</script>\n<script type="module">\n%b</script>\n</body>\n</html>\n' % (library, own)
