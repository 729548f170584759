"""A paragraph on how a run's results were made, for a paper or a notebook. It says only what the card records."""

from headrace.report.blocks import as_text, counted
from headrace.report.folder import Json
from headrace.report.headline import machine_name
from headrace.workloads import BUILT_IN
from headrace.workloads.loading import load_workload

_MOST_NAMES, _LONGEST_VALUE = 3, 200
_COMPUTING_LIBRARIES = ("python", "numpy", "cupy-cuda12x", "cupy-cuda13x")


def methods_paragraph(card: Json) -> str:
    versions = card["versions"]
    libraries = ", ".join(f"{name} {versions[name]}" for name in _COMPUTING_LIBRARIES if name in versions)
    sentences = [
        f"The input was {_input(card)}.",
        *(sentence for workload in card["workloads"] for sentence in _workload(workload)),
        f"The results were computed with headrace {versions['headrace']} ({libraries}) on {card['written'][:10]} "
        f"({machine_name(card)}).",
    ]
    return " ".join(sentences)


def _input(card: Json) -> str:
    source = card.get("source") or {}
    names = [_file_name(name) for name in source.get("names") or [card["store"]]]
    text = ", ".join(names[:_MOST_NAMES])
    if len(names) > _MOST_NAMES:
        text += f" and {len(names) - _MOST_NAMES:,} more"
    if "stores" in card:
        done = sum(store["status"] == "complete" for store in card["stores"])
        text += f": {counted(done, 'store')}, each analysed apart"
    else:
        files = [counted(len(source["files"]), "file")] if len(source.get("files", ())) > len(names) else []
        details = "; ".join([*files, *_arrays(card)])
        text += f" ({details})" if details else ""
    return f"{text}, read with {_listed(source['options'])}" if source.get("options") else text


def _arrays(card: Json) -> list[str]:
    """Of the first pass, since a later one may read a staged copy."""
    inputs = card["passes"][0]["inputs"] if card.get("passes") else []
    shown = [
        f"{array['name']}: {' × '.join(f'{n:,}' for n in array['shape'])} values of {array['dtype']}"
        for array in inputs[:_MOST_NAMES]
    ]
    return shown + ([counted(len(inputs) - _MOST_NAMES, "other array")] if len(inputs) > _MOST_NAMES else [])


def _workload(workload: Json) -> list[str]:
    name = workload["name"]
    if workload.get("reference") in BUILT_IN:  # A report never runs the user's code.
        first_line = (load_workload(workload["reference"]).__doc__ or "").strip().partition("\n")[0]
        is_a_name = (
            not first_line.partition(" ")[0][1:].islower() and first_line[1:2] != " "
        )  # RMSD, Theil-Sen.
        initial = first_line[:1] if is_a_name else first_line[:1].lower()
        sentences = [f"The analysis {name} gave: {initial}{first_line[1:]}"]
    else:
        sentences = [
            f"The analysis was the workload {name} ({_file_name(workload.get('reference') or name)})."
        ]
    params, attrs = _listed(workload["params"]), _listed(workload.get("attrs", {}), but=workload["params"])
    if params:
        sentences.append(f"Its parameters were {params}.")
    if attrs:
        sentences.append(f"Its conventions were {attrs}.")
    return sentences


def _listed(values: Json, but: Json | None = None) -> str:
    shown = {
        name: value for name, value in values.items() if value is not None and (but or {}).get(name) != value
    }
    return "; ".join(f"{name} = {_value(value)}" for name, value in shown.items())


def _value(value: object) -> str:
    text = as_text(value)
    text = _file_name(text) if text.startswith("/") else text
    return text if len(text) <= _LONGEST_VALUE else f"{text[:_LONGEST_VALUE]}…"


def _file_name(path: str) -> str:
    return path.rstrip("/").rpartition("/")[2]
