"""Train a small network on measured activities, tune it, and score compounds with it on two workers.

    python examples/potency.py screen

The data are the 1,017 compounds of the ChEMBL assay CHEMBL2321810, which RDKit ships. The example needs the extras
`molecular` and `models`. Afterwards the network scores any library:

    headrace run examples/potency.py:Potency library.smi -p weights=screen/weights.npz -p precision=float16

potency.toml has the same job as a file, and potency.yaml deploys it to Prefect.
"""

import csv
import sys
from pathlib import Path
from typing import Literal

import numpy as np
import zarr

import headrace

HELD_OUT = slice(None, None, 5)
"""The compounds that training does not see."""


class Potency(headrace.Workload):
    """Each compound's predicted activity, from its Morgan fingerprint."""

    weights: Path
    """The file that `train` wrote."""
    precision: Literal["float32", "float16"] = "float32"
    """Of the first layer, which is nearly all the work. It changes the answer."""
    block: int = headrace.Tunable(4096, [256, 4096, 65536])
    """How many compounds are unpacked and multiplied at once. It changes only the speed."""

    @property
    def tolerance(self):
        return headrace.Tolerance(absolute=1e-2 if self.precision == "float16" else 1e-4)

    def plan(self, source):
        fingerprints = source.variable("fingerprints").named("row", "byte")
        return headrace.Plan(
            {"fingerprints": headrace.Input(fingerprints)},
            ("row",),
            {"activity": headrace.Rows("float32")},
            labels={"row": range(fingerprints.shape[0]), "id": source.read(source.variable("ids"))},
            compute_scratch=48,  # A byte becomes eight bits, and those become floats.
            core_bytes_per_second=2e7,
        )

    def setup(self, device):
        with np.load(self.weights) as saved:
            layers = {name: device.xp.asarray(saved[name], "float32") for name in saved}
        return layers | {"hidden": layers["hidden"].astype(self.precision)}

    def compute(self, batch):
        xp, layers, packed = batch.xp, batch.state, batch["fingerprints"]
        activity = xp.empty(len(packed), "float32")
        for start in range(0, len(packed), self.block):
            rows = packed[start : start + self.block]
            bits = xp.unpackbits(rows.ravel(), bitorder="little").reshape(len(rows), -1)
            hidden = xp.maximum(bits.astype(self.precision) @ layers["hidden"] + layers["hidden_bias"], 0)
            activity[start : start + self.block] = hidden @ layers["last"] + layers["last_bias"]
        return {"activity": activity}


def prepare(library):
    """Write the compounds' fingerprints to a store, and return their measured activities."""
    from rdkit import RDConfig

    data = Path(RDConfig.RDContribDir, "FreeWilson", "data")
    # Small chunks, so that so few compounds still give both workers something to do.
    headrace.rechunk(data / "CHEMBL2321810.smi", library, chunks=[128, 256], overwrite=True)
    with (data / "CHEMBL2321810_act.csv").open() as file:
        measured = {row["Name"]: float(row["Act"]) for row in csv.DictReader(file)}
    return np.array([measured[name] for name in zarr.open_group(library)["ids"][:]])


def train(library, measured, weights):
    """Fit a network with one hidden layer to the compounds that are not held out, and save it."""
    from sklearn.neural_network import MLPRegressor

    packed = zarr.open_group(library)["fingerprints"][:]
    bits = np.unpackbits(packed, axis=1, bitorder="little").astype("float32")
    bits, measured = np.delete(bits, HELD_OUT, axis=0), np.delete(measured, HELD_OUT)
    network = MLPRegressor(hidden_layer_sizes=[32], alpha=1, tol=1e-3, random_state=0)
    network.fit(bits, (measured - measured.mean()).astype("float32"))
    (hidden, last), (hidden_bias, last_bias) = network.coefs_, network.intercepts_
    np.savez(
        weights,
        hidden=hidden,
        hidden_bias=hidden_bias,
        last=last[:, 0],
        last_bias=last_bias + measured.mean(),
    )


def main(folder, budget="20s", **settings):
    folder.mkdir(parents=True, exist_ok=True)
    library, weights = folder / "library.zarr", folder / "weights.npz"
    measured = prepare(library)
    train(library, measured, weights)
    settings = {"workers": 2, "part_size": "64KiB", "overwrite": True} | settings
    # The sweep chooses `block`, and the run picks that up. Of `precision` it only gives the speed and the error.
    vary = {"precision": ["float32", "float16"]}
    tuning = headrace.tune(
        Potency(weights=weights), library, folder / "sweep", vary=vary, budget=budget, **settings
    )
    half = tuning.card["vary"][1]
    print(tuning.card["verdict"])
    print(
        f"float16 is {half['speedup']:.2g} times as fast, and moves an activity by up to {half['max_error']:.2g}."
    )
    result = headrace.run(Potency(weights=weights), library, folder / "scores", **settings)
    predicted = result.table()["activity"].to_numpy()
    correlation = np.corrcoef(predicted[HELD_OUT], measured[HELD_OUT])[0, 1]
    print(f"Pearson's r is {correlation:.2f} for the {len(measured[HELD_OUT])} compounds that were held out.")
    return result


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else "screen"))
