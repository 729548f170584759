"""The plots that a paper would make of the molecular workloads' tables."""

import base64
import math
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from headrace.report.blocks import Panel, counted, packed
from headrace.report.folder import Json
from headrace.report.tables import extremes
from headrace.storage.writing.arrow_columns import column_values

_MOST_ROWS = 1 << 22
_MOST_LINES = 8
_MOST_RESIDUES = 20_000
_LINE_BUCKETS = 1000
_MAP_SIDE = 300
_ANGLE_BINS = 90
_MOST_POINTS = 4000
_MOST_PAIRS, _MOST_COLUMNS = 15, 30
_FEWEST_MAP_RESIDUES = 4
_MOST_STRUCTURES, _LONGEST_SMILES, _STRUCTURE_PIXELS = 12, 400, (260, 180)


class Drawing(NamedTuple):
    chart: Json
    caption: str = ""


class Plot(NamedTuple):
    title: str
    draw: Callable[[Any, Json], Drawing | None]
    """Gets some of the table's rows, and the workload's parameters. None means that there is nothing to draw."""
    needs: Sequence[str]
    also: Sequence[str] | None = ()
    """Further columns, which are read if they are there. None stands for all."""
    replaces_preview: bool = True
    first_rows: int | None = None
    """How many rows it looks at, if those are only the table's first."""

    def columns(self, schema: Any) -> list[str] | None:
        if not set(self.needs) <= set(schema.names):
            return None
        return [name for name in schema.names if self.also is None or name in (*self.needs, *self.also)]


def plots_of(workload: Json, result: str) -> Sequence[Plot]:
    """A user's workload may have a built-in one's name, but not its reference."""
    return (
        _PLOTS.get(result.removesuffix(".parquet"), ()) if workload["reference"] == workload["name"] else ()
    )


def plot_panels(workload: Json, path: Path, limit_rows: int) -> Iterator[tuple[Plot, Panel]]:
    files = sorted(path.glob("*.parquet")) if path.is_dir() else [path]
    most_rows = min(limit_rows // 4, _MOST_ROWS)  # Unlike a line, a plot holds all that it reads.
    for plot in plots_of(workload, path.name) if files else ():
        columns = plot.columns(pq.read_schema(files[0]))
        if columns is None:
            continue
        table, rows = _read(files, columns, plot.first_rows or most_rows, spread=not plot.first_rows)
        drawing = plot.draw(table, workload["params"]) if len(table) else None
        if drawing:
            caption = f"{drawing.caption} From `{path.name}`, {counted(rows, 'row')}"
            if len(table) < rows and not plot.first_rows:
                caption += f", of which {len(table):,} in evenly spaced stretches were read"
            is_wide = drawing.chart["kind"] == "structures"
            yield plot, Panel(plot.title, f"{caption.strip()}.", drawing.chart, wide=is_wide)


def _read(files: list[Path], columns: list[str], limit_rows: int, *, spread: bool) -> tuple[Any, int]:
    """Row groups with about so many rows, and the number of all rows."""
    footers = {file: pq.read_metadata(file) for file in files}
    groups = [(file, number) for file, footer in footers.items() for number in range(footer.num_row_groups)]
    rows = sum(footer.num_rows for footer in footers.values())
    count = min(math.ceil(len(groups) * limit_rows / max(rows, 1)), len(groups))
    tables = [pq.read_schema(files[0]).empty_table().select(columns)] if not count else []
    for place in np.linspace(0, len(groups) - 1, count).round().astype(int) if spread else range(count):
        file, number = groups[place]
        with pq.ParquetFile(file, metadata=footers[file]) as opened:
            tables.append(opened.read_row_group(number, columns))
    return pa.concat_tables(tables), rows


def _numbers(table: Any, name: str) -> NDArray[Any]:
    return column_values(table[name])


def _along_time(table: Any) -> tuple[NDArray[Any], str]:
    return (
        (_numbers(table, "time"), "Time (ps)")
        if "time" in table.column_names
        else (_numbers(table, "frame"), "Frame")
    )


def _series(table: Any, names: Sequence[str], y_title: str) -> Drawing:
    (x, x_title), lines = _along_time(table), []
    for name in names[:_MOST_LINES]:
        y = _numbers(table, name)
        kept = extremes(y, math.ceil(len(y) / _LINE_BUCKETS))
        lines.append({"name": name, "x": packed(x[kept]), "y": packed(y[kept], "<f4")})
    caption = f"The first {_MOST_LINES} of {len(names)} columns." if len(names) > _MOST_LINES else ""
    return Drawing({"kind": "profile", "lines": lines, "x_title": x_title, "y_title": y_title}, caption)


def _distances(table: Any, params: Json) -> Drawing:
    return _series(table, list(params["pairs"]), "Distance (Å)")


def _native_contacts(table: Any, params: Json) -> Drawing | None:
    return _series(table, ["q"], "Q") if np.isfinite(_numbers(table, "q")).any() else None


def _short_segment(segid: str) -> str:
    """MDAnalysis calls a TPR file's chain A `seg_0_Protein_chain_A`."""
    return re.sub(r"^seg_\d+_(\w+_chain_)?", "", segid)


def _residue_label(row: Json, pattern: str, shows_chain: bool) -> str:
    """Such as `B:ASP25`. In `pattern`, `{}` stands for `resid` and the like."""
    segid, chain, resname, resid, icode = (
        row.get(pattern.format(name), "") for name in ("segid", "chainID", "resname", "resid", "icode")
    )
    prefix = f"{chain or _short_segment(segid)}:" if shows_chain else ""
    return f"{prefix}{resname}{resid}{icode}"


def _has_several_chains(rows: Sequence[Json], *patterns: str) -> bool:
    chains = {
        (row.get(each.format("segid")), row.get(each.format("chainID"))) for row in rows for each in patterns
    }
    return len(chains) > 1


def _most_frequent(table: Any, column: str) -> tuple[list[Json], str]:
    """The rows with the largest shares, and those shares in per cent."""
    order = np.argsort(-_numbers(table, column), kind="stable")[:_MOST_PAIRS]
    rows = _rows_at(table, order)
    return rows, packed([100 * row[column] for row in rows])


def _rows_at(table: Any, places: NDArray[Any]) -> list[Json]:
    return [table.slice(place, 1).to_pylist()[0] for place in places.tolist()]


def _by_residue(table: Any, column: str, y_title: str) -> Drawing | None:
    """A line for each stretch of rising residue numbers, which is a chain."""
    order = np.argsort(_numbers(table, "atom" if "atom" in table.column_names else "residue"), kind="stable")
    resids, values = _numbers(table, "resid")[order], _numbers(table, column)[order]
    segids, chain_ids, icodes, resnames = (
        np.array(table[name].to_pylist())[order] if name in table.column_names else np.full(len(order), "")
        for name in _NAMES
    )
    segids = np.char.strip(segids + " " + chain_ids)
    changes = (resids[1:] != resids[:-1]) | (segids[1:] != segids[:-1]) | (icodes[1:] != icodes[:-1])
    heads = np.flatnonzero(np.append(True, changes))
    if not 1 < len(heads) <= _MOST_RESIDUES:
        return None
    means = np.add.reduceat(values, heads) / np.diff(heads, append=len(values))
    resids, segids = resids[heads], segids[heads]
    texts = resnames[heads] + " " + resids.astype(str) + icodes[heads]
    chains = np.split(
        np.arange(len(heads)), np.flatnonzero((np.diff(resids) < 0) | (segids[1:] != segids[:-1])) + 1
    )
    x, x_title = resids, "Residue"
    if len(chains) > _MOST_LINES:
        chains, x, x_title = [np.arange(len(heads))], np.arange(1, len(heads) + 1), "Residue, in order"
    names = [_short_segment(str(segids[chain[0]])) for chain in chains]
    if len(set(names)) < len(names):  # The chains share a segment, as in a GRO file.
        names = [f"Chain {number}" for number in range(1, len(chains) + 1)]
    lines = [
        {
            "name": name,
            "x": packed(x[chain]),
            "y": packed(means[chain], "<f4"),
            "text": texts[chain].tolist(),
        }
        for name, chain in zip(names, chains, strict=True)
    ]
    caption = "Each residue has the mean of its atoms." if len(heads) < len(values) else ""
    return Drawing({"kind": "profile", "lines": lines, "x_title": x_title, "y_title": y_title}, caption)


def _grid(x: NDArray[Any], y: NDArray[Any], values: NDArray[Any], titles: Sequence[str], **more: Any) -> Json:
    """`values` is (y, x), and 0 is drawn as nothing."""
    drawn = {"x": packed(x), "y": packed(y), "values": packed(np.where(values == 0, np.nan, values), "<f4")}
    return {
        "kind": "density",
        **drawn,
        **dict(zip(("x_title", "y_title", "title"), titles, strict=True)),
        **more,
    }


def _contact_map(table: Any, params: Json) -> Drawing | None:
    a, b, shares = (_numbers(table, name) for name in ("residue_a", "residue_b", "frequency"))
    if params.get("select_b") is not None and min(np.ptp(a), np.ptp(b)) + 1 < _FEWEST_MAP_RESIDUES:
        return None  # That of a ligand would be one line.
    title = "Residue index"
    if {"resid_a", "resid_b"} <= set(table.column_names):
        offsets = np.concatenate([_numbers(table, "resid_a") - a, _numbers(table, "resid_b") - b])
        if offsets.min() == offsets.max():  # The residues' own numbers count up without a break.
            a, b, title = a + offsets[0], b + offsets[0], "Residue"
    if params.get("select_b") is None:
        a, b, shares = np.append(a, b), np.append(b, a), np.append(shares, shares)
    widths = [math.ceil((np.ptp(each) + 1) / _MAP_SIDE) for each in (a, b)]
    bins = [(each - each.min()) // width for each, width in zip((a, b), widths, strict=True)]
    values = np.zeros((bins[1].max() + 1, bins[0].max() + 1))
    np.fmax.at(values, (bins[1], bins[0]), shares)
    x, y = (
        each.min() + width * np.arange(count) + (width - 1) / 2
        for each, width, count in zip((a, b), widths, values.shape[::-1], strict=True)
    )
    caption = (
        f"A cell shows the most frequent of {widths[0]} by {widths[1]} pairs." if max(widths) > 1 else ""
    )
    is_square = params.get("select_b") is None
    return Drawing(_grid(x, y, values, (title, title, "Share of frames"), square=is_square, most=1), caption)


def _ramachandran(table: Any, params: Json) -> Drawing | None:
    phi, psi = _numbers(table, "phi"), _numbers(table, "psi")
    both = np.isfinite(phi + psi)
    if not both.any():
        return None
    rows, columns = (
        ((each[both] + 180) * (_ANGLE_BINS / 360)).astype(int) % _ANGLE_BINS for each in (psi, phi)
    )
    counts = np.bincount(rows * _ANGLE_BINS + columns, minlength=_ANGLE_BINS**2).reshape(_ANGLE_BINS, -1)
    centres = (np.arange(_ANGLE_BINS) + 0.5) * 360 / _ANGLE_BINS - 180
    chart = _grid(
        centres, centres, counts, ("φ (°)", "ψ (°)", "Residues"), square=True, tick=90, logarithmic=True
    )
    return Drawing(chart, f"All residues of all frames, in cells of {360 // _ANGLE_BINS}°.")


def _first_components(table: Any, params: Json) -> Drawing:
    step, (times, title) = math.ceil(len(table) / _MOST_POINTS), _along_time(table)
    x, y = (packed(_numbers(table, name)[::step], "<f4") for name in ("pc1", "pc2"))
    chart = {"kind": "points", "x": x, "y": y, "values": packed(times[::step]), "title": title}
    caption = f"One frame in {step:,} is drawn." if step > 1 else ""
    return Drawing(chart | {"x_title": "PC 1 (Å)", "y_title": "PC 2 (Å)"}, caption)


def _columns(table: Any, x: str, y: str, titles: tuple[str, str], scale: float = 1) -> Drawing:
    shown = table.slice(0, _MOST_COLUMNS)
    chart = {
        "kind": "columns",
        "names": list(map(str, shown[x].to_pylist())),
        "values": packed(scale * _numbers(shown, y)),
    }
    caption = f"The first {_MOST_COLUMNS}." if len(table) > _MOST_COLUMNS else ""
    return Drawing(chart | {"x_title": titles[0], "y_title": titles[1]}, caption)


def _steadiest_bonds(table: Any, params: Json) -> Drawing:
    rows, values = _most_frequent(table, "occupancy")
    several = _has_several_chains(rows, "hydrogen_{}", "acceptor_{}")

    def atom(row: Json, role: str) -> str:
        return f"{_residue_label(row, role + '_{}', several)} {row.get(f'{role}_name', row[role])}".strip()

    names = [f"{atom(row, 'hydrogen')} → {atom(row, 'acceptor')}" for row in rows]
    chart = {"kind": "columns", "names": names, "values": values, "x_title": "", "y_title": "Occupancy (%)"}
    return Drawing(chart | {"lying": True}, "From the hydrogen to the acceptor.")


def _steadiest_contacts(table: Any, params: Json) -> Drawing | None:
    """Between two groups, such as a ligand and its site. Within one, most contacts are always there."""
    if params.get("select_b") is None:
        return None
    rows, values = _most_frequent(table, "frequency")
    several = _has_several_chains(rows, "{}_a", "{}_b")
    names = [
        " – ".join(_residue_label(row, "{}_" + side, several) or str(row[f"residue_{side}"]) for side in "ab")
        for row in rows
    ]
    chart = {
        "kind": "columns",
        "names": names,
        "values": values,
        "x_title": "",
        "y_title": "Share of frames (%)",
    }
    return Drawing(chart | {"lying": True})


def _structures(rows: Sequence[Json], label: Callable[[Json], str], caption: str) -> Drawing | None:
    try:
        from rdkit import Chem, rdBase
        from rdkit.Chem.Draw import rdMolDraw2D
    except ImportError:  # A store can be searched without RDKit.
        return None
    pictures = []
    for row in (
        row for row in rows if isinstance(row["smiles"], str) and 0 < len(row["smiles"]) <= _LONGEST_SMILES
    ):
        with rdBase.BlockLogs():
            molecule = Chem.MolFromSmiles(row["smiles"])
        if molecule is not None:
            canvas = rdMolDraw2D.MolDraw2DSVG(*_STRUCTURE_PIXELS)
            rdMolDraw2D.PrepareAndDrawMolecule(canvas, molecule)
            canvas.FinishDrawing()
            image = base64.b64encode(canvas.GetDrawingText().encode()).decode()
            pictures.append({"image": image, "smiles": row["smiles"], "label": f"{label(row):.120}"})
    return Drawing({"kind": "structures", "pictures": pictures}, caption) if pictures else None


def _hit_structures(table: Any, params: Json) -> Drawing | None:
    def label(row: Json) -> str:
        return f"{row.get('id', row['row'])}: {row['score']:.2f} to {row.get('query_id', 'query ' + str(row['query']))}"

    best = np.sort(np.argsort(_numbers(table, "rank"), kind="stable")[:_MOST_STRUCTURES])
    return _structures(_rows_at(table, best), label, "The best hits of the first queries, with their scores.")


def _center_structures(table: Any, params: Json) -> Drawing | None:
    def label(row: Json) -> str:
        return f"{row.get('id', row['center'])}: cluster {row['cluster']}, {counted(row['size'], 'compound')}"

    return _structures(table.slice(0, _MOST_STRUCTURES).to_pylist(), label, "Those of the first clusters.")


_TIME, _NAMES = ("frame", "time"), ("segid", "chainID", "icode", "resname")
_FEW_ROWS = _MOST_COLUMNS + 1
UNSHOWN = ("pca.atoms.parquet",)
"""Tables that only serve to read others, and get no panel."""
_PLOTS = {
    "rmsf": [
        Plot(
            "RMSF by residue",
            lambda table, _: _by_residue(table, "rmsf", "RMSF (Å)"),
            ("atom", "rmsf", "resid"),
            _NAMES,
        )
    ],
    "hbonds.pairs": [Plot("The steadiest hydrogen bonds", _steadiest_bonds, ("occupancy",), None)],
    "contacts": [
        Plot("Fraction of native contacts", _native_contacts, ("q",), _TIME, replaces_preview=False)
    ],
    "contacts.pairs": [
        Plot("Contact map", _contact_map, ("residue_a", "residue_b", "frequency"), ("resid_a", "resid_b")),
        Plot("The steadiest contacts", _steadiest_contacts, ("residue_a", "residue_b", "frequency"), None),
    ],
    "distances": [Plot("Distances", _distances, (), None)],
    "dihedrals": [Plot("Ramachandran plot", _ramachandran, ("phi", "psi"))],
    "sasa.residues": [
        Plot(
            "Mean surface by residue",
            lambda table, _: _by_residue(table, "mean", "Solvent-accessible surface (Å²)"),
            ("residue", "mean", "resid"),
            _NAMES,
        )
    ],
    "pca": [Plot("The first two components", _first_components, ("pc1", "pc2"), _TIME)],
    "pca.modes": [
        Plot(
            "Variance of each component",
            lambda table, _: _columns(
                table, "component", "share", ("Component", "Share of all variance (%)"), 100
            ),
            ("component", "share"),
            first_rows=_FEW_ROWS,
        )
    ],
    "cluster.sizes": [
        Plot(
            "Cluster populations",
            lambda table, _: _columns(table, "cluster", "share", ("Cluster", "Share of frames (%)"), 100),
            ("cluster", "share"),
            first_rows=_FEW_ROWS,
        )
    ],
    "tanimoto": [Plot("The hits' structures", _hit_structures, ("smiles",), None, False, first_rows=1000)],
    "butina.sizes": [
        Plot(
            "Cluster populations",
            lambda table, _: _columns(table, "cluster", "size", ("Cluster", "Compounds")),
            ("cluster", "size"),
            first_rows=_FEW_ROWS,
        ),
        Plot("The centres' structures", _center_structures, ("smiles",), None, first_rows=_FEW_ROWS),
    ],
}
