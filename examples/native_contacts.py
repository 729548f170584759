"""headrace run examples/native_contacts.py:Contacts protein.zarr --out contacts -p cutoff=8"""

import numpy as np

from headrace import Chart, Input, InputError, Plan, Rows, Workload


class Contacts(Workload):
    """The share of the first frame's contacts that each frame keeps."""

    cutoff: float = 8.0
    """Atoms nearer than this, in the store's unit of length, are in contact."""

    def plan(self, source):
        positions = source.variable("positions").named("frame", "atom", "xyz")
        native = source.read(positions, 0)
        pairs = np.argwhere(np.triu(np.linalg.norm(native[:, None] - native, axis=2) < self.cutoff, k=4))
        if not len(pairs):
            raise InputError(f"No atoms lie within {self.cutoff} of each other. Raise the cutoff.")
        return Plan(
            inputs={"xyz": Input(positions)},
            split=("frame",),
            outputs={"q": Rows()},
            constants={"pairs": pairs.T},
            labels={"frame": range(positions.shape[0])},
            chart=Chart("frame", "q", "Frame", "Native contacts kept"),
            compute_scratch=8 * len(pairs) / len(native),
        )

    def compute(self, batch):
        a, b = (batch["xyz"][:, atoms].astype(float) for atoms in batch.constants["pairs"])
        return {"q": (((a - b) ** 2).sum(axis=2) < self.cutoff**2).mean(axis=1)}
