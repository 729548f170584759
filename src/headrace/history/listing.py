"""The record of runs and sweeps as rows for a terminal."""

from collections.abc import Sequence
from datetime import datetime

from headrace.history.records import Entry
from headrace.report.blocks import Column, Table, factor, known, tabulate
from headrace.units import format_rate, format_seconds


def history_table(entries: Sequence[Entry]) -> Table:
    columns: list[Column] = [
        ("When (UTC)", lambda entry: f"{datetime.fromisoformat(entry['written']):%Y-%m-%d %H:%M}"),
        ("Kind", lambda entry: entry["kind"]),
        ("Workloads", lambda entry: ",".join(entry["workloads"])),
        ("Input", lambda entry: entry["store"].rstrip("/").rpartition("/")[2]),
        ("Device", lambda entry: entry["device"]),
        ("Time", lambda entry: format_seconds(entry["seconds"])),
        ("Rate", lambda entry: known(format_rate, entry.get("bytes_per_second") or None)),
        ("Limit", lambda entry: known(str, entry.get("bottleneck"))),
        ("Note", _note),
        ("Folder", lambda entry: entry["out"]),
    ]
    return tabulate(entries, columns)


def _note(entry: Entry) -> str:
    if entry["status"] != "complete":
        return str(entry["status"])
    if entry.get("slowdown"):
        return f"{factor(entry['slowdown']['factor'])} slower, in {entry['slowdown']['stage']}"
    return f"{factor(entry['speedup'])} the defaults" if entry.get("speedup") else ""
