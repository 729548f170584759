"""The short form of a report, for a terminal and for Prefect's artifacts."""

import re
from collections.abc import Iterator
from pathlib import Path

from headrace.engine.resume.folder import PAGES
from headrace.report.blocks import Table, settings_in_words, split_code
from headrace.report.details import route_sentences
from headrace.report.folder import Folder
from headrace.report.headline import Advice, headline
from headrace.report.limits import step_table
from headrace.report.results import result_files
from headrace.report.stores import joined_results
from headrace.report.sweep import VARY_CAPTION, best_table, read_trials, sweep_note, vary_table
from headrace.storage.objects.locations import child

_BEST_TRIALS = 5
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
# An underscore inside a word, and a sign that does not open a line, mean nothing in Markdown.
_MARKUP = re.compile(r"[\\`*\[\]<>|~&$#]|(?<![^\W_])_|_(?![^\W_])|^[-+=]")
_NUMBERED = re.compile(r"^(\d+)(?=[.)]( |$))")


def summary(out: str | Path, price_per_hour: float | None = None, *, warnings: bool = True) -> str:
    """Markdown about the run or the sweep in `out`. `warnings=False` is for a caller that has shown them."""
    return "\n\n".join(filter(None, _blocks(Folder.open(out), price_per_hour, warnings))) + "\n"


def _blocks(folder: Folder, price_per_hour: float | None, warnings: bool) -> Iterator[str]:
    top = headline(folder, price_per_hour)
    yield f"## {_text(top.title)}"
    yield _prose(top.verdict)
    yield top.error and _fenced(top.error, "text")
    figures = [f"- {own.label}: **{_text(own.value)}** ({_text(own.note)})" for own in top.figures]
    if folder.latest is folder.run:
        figures.append(f"- Settings: {_text(settings_in_words(folder.run['settings']))}")
    figures += [f"- {_text(route)}" for route in route_sentences(folder.latest)]
    yield "\n".join([*figures, f"- Machine: {_text(top.context[0])}"])
    yield _text(top.footnote)
    yield top.command and f"{top.command_purpose}:\n\n{_fenced(top.command, 'sh')}"
    if folder.latest is folder.sweep and folder.sweep.get("vary"):
        yield f"### Values that change the answer\n\n{_table(vary_table(folder.sweep))}\n\n{_prose(VARY_CAPTION)}"
    if folder.measured:
        yield _table(step_table(folder.measured))
    if (best := best_table(read_trials(folder), _BEST_TRIALS)).rows:
        yield f"### Best trials\n\n{_text(sweep_note(folder))}\n\n{_table(best)}"
    yield _list("Advice", [_advice(advice) for advice in top.advice])
    yield _list("Warnings", [_prose(warning) for warning in top.warnings if warnings])
    yield _list("Files", [_code(str(child(folder.url or str(folder.path), name))) for name in _files(folder)])


def _files(folder: Folder) -> list[str]:
    if "stores" in folder.run:
        joined = [name for _, name in joined_results(folder.run)]
        results = [name if name.endswith(".parquet") else f"STORE/{name}" for name in joined]
    else:
        results = [path.name for _, path in result_files(folder)]
    return results + [name for name in PAGES if folder.url or (folder.path / name).exists()]


def _advice(advice: Advice) -> str:
    gain = f" ({advice.gain} as fast)" if advice.gain else ""
    command = f"\n\n{_fenced(advice.command, 'sh')}".replace("\n", "\n  ") if advice.command else ""
    return _prose(advice.text) + gain + command


def _list(title: str, items: list[str]) -> str:
    return "\n".join([f"### {title}\n", *(f"- {item}" for item in items)]) if items else ""


def _table(table: Table) -> str:
    rules = ["---" if place in table.text_columns else "--:" for place in range(len(table.headers))]
    rows = [map(_text, table.headers), rules, *(map(_text, row) for row in table.rows)]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def printable(text: str) -> str:
    """A terminal obeys control characters, so they are spelled out."""
    return _CONTROLS.sub(lambda found: ascii(found[0])[1:-1], text)


def _text(text: str) -> str:
    escaped = _MARKUP.sub(r"\\\g<0>", re.sub(r"\s+", " ", printable(text)))
    return _NUMBERED.sub(r"\1\\", escaped)


def _prose(text: str) -> str:
    return "".join(_code(piece) if is_code else _text(piece) for piece, is_code in split_code(text))


def _fence(text: str, shortest: int) -> str:
    return "`" * max([shortest, *(len(run) + 1 for run in re.findall("`+", text))])


def _code(text: str) -> str:
    fence, pad = _fence(text, 1), " " * ("`" in text)
    return fence + pad + printable(text).replace("\n", " ") + pad + fence


def _fenced(text: str, language: str) -> str:
    return f"{_fence(text, 3)}{language}\n{printable(text)}\n{_fence(text, 3)}"
