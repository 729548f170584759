"""What users of mdtraj, MDAnalysis and RDKit would run. It imports nothing of headrace, so that it can be timed whole.

python -m benchmarks.molecular_peers FILE.xtc FILE.pdb BONDS.npy     the analyses of a paper, in mdtraj
"""

import sys
import warnings

import numpy as np

BLOCK_FRAMES = 50


def mdanalysis_hbonds(universe, select):
    """Donors are paired with their hydrogens once, and not in every frame."""
    from MDAnalysis.analysis.hydrogenbonds import HydrogenBondAnalysis

    polar = f"({select}) and name N* O* and not name NA"
    with warnings.catch_warnings(action="ignore"):
        hydrogens = universe.select_atoms(f"name H* and bonded ({polar})")
        analysis = HydrogenBondAnalysis(
            universe,
            hydrogens_sel="index " + " ".join(map(str, hydrogens.indices)),
            acceptors_sel=polar,
            update_selections=False,
        )
    frames = len(universe.trajectory)
    return lambda: np.bincount(analysis.run().results.hbonds[:, 0].astype(int), minlength=frames)


def mdtraj_hbonds(frames):
    """The bonds of any frame, by Baker and Hubbard's criterion. It gives no count for each frame."""
    import mdtraj

    return mdtraj.baker_hubbard(frames, freq=0.0, distance_cutoff=0.2, angle_cutoff=150)


def mdanalysis_contacts(universe):
    from MDAnalysis.lib.distances import self_capped_distance

    heavy, counts = universe.select_atoms("protein and not name H*"), []
    residues = heavy.resindices
    for step in universe.trajectory:
        pairs = self_capped_distance(heavy.positions, 4.5, box=step.dimensions, return_distances=False)
        a, b = np.sort(residues[pairs], axis=1).T
        counts.append(len(np.unique((a * len(residues) + b)[b - a >= 3])))
    return np.array(counts)


def mdtraj_contacts(frames):
    """From its neighbour list, which is many times quicker than `compute_contacts`."""
    import mdtraj

    heavy = frames.atom_slice([atom.index for atom in frames.topology.atoms if atom.element.symbol != "H"])
    residues, counts = np.array([atom.residue.index for atom in heavy.topology.atoms]), []
    for frame in range(len(heavy)):
        lists = mdtraj.compute_neighborlist(heavy, 0.45, frame)
        a, b = np.repeat(residues, list(map(len, lists))), residues[np.concatenate(lists)]
        counts.append(len(np.unique((a * len(residues) + b)[b - a >= 3])))
    return np.array(counts)


def mdtraj_sasa(frames):
    """One frame a call: mdtraj 1.11 carries a remainder from each frame of a call into the next."""
    import mdtraj

    return np.array(
        [100 * mdtraj.shrake_rupley(frames.slice(i, copy=False)).sum(dtype=float) for i in range(len(frames))]
    )


def mdtraj_matrix(frames, rows):
    import mdtraj

    frames.center_coordinates()
    return 10 * np.array([mdtraj.rmsd(frames, frames, row, precentered=True) for row in range(rows)])


def rdkit_butina(packed, cutoff=0.35):
    from rdkit import DataStructs
    from rdkit.ML.Cluster import Butina

    prints = [DataStructs.CreateFromBinaryText(row.tobytes()) for row in packed]
    rows = [
        DataStructs.BulkTanimotoSimilarity(prints[i], prints[:i], returnDistance=True)
        for i in range(1, len(prints))
    ]
    clusters = np.empty(len(prints), int)
    for number, members in enumerate(
        Butina.ClusterData(np.concatenate(rows), len(prints), cutoff, isDistData=True)
    ):
        clusters[list(members)] = number
    return clusters


def mdtraj_paper(trajectory, structure, bonds):
    """RMSD, Rg, RMSF, hydrogen bonds, contacts, SASA, dihedrals and PCA of the protein, which `structure` holds."""
    import mdtraj

    topology, reference, kept = mdtraj.load(structure).topology, None, {}
    alphas, masses = topology.select("name CA"), np.array([atom.element.mass for atom in topology.atoms])
    with mdtraj.formats.XTCTrajectoryFile(str(trajectory)) as file:
        while len((block := file.read(BLOCK_FRAMES, atom_indices=slice(0, topology.n_atoms)))[0]):
            frames = mdtraj.Trajectory(block[0], topology)
            frames.unitcell_vectors = block[3]
            frames.make_molecules_whole(inplace=True, sorted_bonds=bonds)
            trace = frames.atom_slice(alphas)
            reference = reference or trace[0]
            found = {
                "rmsd": 10 * mdtraj.rmsd(trace, reference),
                "rg": 10 * mdtraj.compute_rg(frames, masses),
                "hbonds": mdtraj_hbonds(frames),
                "contacts": mdtraj_contacts(frames),
                "sasa": mdtraj_sasa(frames),
                "phi": mdtraj.compute_phi(frames)[1],
                "psi": mdtraj.compute_psi(frames)[1],
                "fitted": 10 * trace.superpose(reference).xyz,
            }
            for name, values in found.items():
                kept.setdefault(name, []).append(values)
    answers = {name: np.concatenate(values) for name, values in kept.items()}
    fitted = answers.pop("fitted").astype(float)
    answers["rmsf"] = np.sqrt(fitted.var(axis=0).sum(axis=1))
    answers["variances"] = np.linalg.eigh(np.cov(fitted.reshape(len(fitted), -1).T))[0][::-1]
    return answers


if __name__ == "__main__":
    print(len(mdtraj_paper(sys.argv[1], sys.argv[2], np.load(sys.argv[3]))["rmsd"]), "frames")
