"""headrace run examples/native_contacts.py:Contacts md.xtc --topology md.tpr --out q -p 'select=name CA'"""

import numpy as np

from headrace import InputError, Rows
from headrace.molecular import Frames, Selection, System, TrajectoryWorkload


class Contacts(TrajectoryWorkload):
    """The share of the first frame's contacts that each frame keeps."""

    select: Selection = None
    cutoff: float = 8.0

    def plan(self, source):
        system = System(self, source)
        atoms = system.select(self.select)
        near = system.frame(0).neighbours(self.cutoff, atoms)
        pairs = atoms[np.stack([near.first, near.second])][:, near.second - near.first >= 4]
        if not pairs.size:
            raise InputError(f"No atoms lie within {self.cutoff} Å of each other. Raise the cutoff.")
        return system.plan({"q": Rows()}, constants={"pairs": pairs}, frame_scratch_bytes=9 * pairs.shape[1])

    def compute(self, batch):
        return {"q": (Frames.of(batch).distances(*batch.constants["pairs"]) < self.cutoff).mean(axis=1)}
