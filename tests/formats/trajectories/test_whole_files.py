"""Every frame of a file is read, whatever the file is called and however it was saved or cut."""

import bz2
import gzip
import lzma
import struct

import numpy as np
import pytest
from numpy.testing import assert_allclose

from headrace.errors import InputError
from headrace.formats.trajectories.structures import mdanalysis, open_universe
from headrace.sources.opening import open_source
from support import trajectory_formats as formats
from support.trajectory_formats import BOXES, POSITIONS, TIMES, cryst1, frames_of, pdb_atoms, read, save

pytest.importorskip("MDAnalysis")

WRITERS = {
    "run.gro": formats.gro,
    "run.pdb": formats.gromacs_pdb,
    "run.xyz": formats.extended_xyz,
    "run.arc": formats.tinker,
    "dump.run": formats.timed_dump,
    "mdcrd": formats.mdcrd,
    "HISTORY": formats.history,
    "run.trc": formats.gromos,
    "run.trr": formats.trr,
    "run.dcd": formats.dcd,
}
NAMES = [*WRITERS, "run.xtc"]
WITHOUT_TIMES = ("run.xyz", "run.arc", "mdcrd")


@pytest.fixture
def topology(tmp_path):
    return save(tmp_path, "top.xyz", formats.xyz(POSITIONS[0], ""))


def xtc_frames(folder, positions=POSITIONS):
    frames = []
    for points, box, time in zip(positions, BOXES, TIMES, strict=True):
        with mdanalysis("lib.formats.libmdaxdr").XTCFile(str(folder / "frame"), "w") as file:
            file.write(points / 10, box / 10, 0, time, 1000)
        frames.append((folder / "frame").read_bytes())
    (folder / "frame").unlink()
    return frames


def frames_named(name, folder):
    return frames_of(WRITERS[name]) if name in WRITERS else xtc_frames(folder)


def assert_first_frames(found, name):
    count = len(found.positions)
    assert_allclose(found.positions, POSITIONS[:count], atol=1e-4)
    assert_allclose(np.array(found.boxes, float), BOXES[:count], atol=1e-4)
    assert found.times == ([None] * count if name in WITHOUT_TIMES else pytest.approx(TIMES[:count]))


@pytest.mark.parametrize("name", NAMES)
def test_files_as_people_save_them_give_every_frame_and_nothing_is_written_beside(tmp_path, topology, name):
    content = b"".join(frames_named(name, tmp_path))
    saved = {
        name: content,
        name.swapcase(): content,
        f"#{name}.1#": content,
        f"{name}.gz": gzip.compress(content),
        f"{name}.BZ2": bz2.compress(content),
        f"{name}.xz": lzma.compress(content),
    }
    if content.isascii() and b"\0" not in content:
        saved[f"windows {name}"] = b"\xef\xbb\xbf" + content.replace(b"\n", b"\r\n").rstrip()
        saved[f"blank lines {name}"] = content + b"\n \n\n"
        saved[f"latin {name}"] = content.replace(b"title", b"t\xeftle").replace(b"Protein", b"Prot\xe9ine")
    for saved_name, saved_content in saved.items():
        found = read(save(tmp_path, saved_name, saved_content), topology=topology)
        assert (len(found.positions), found.frame_count, found.warnings) == (4, 4, []), saved_name
        assert_first_frames(found, name)
    assert {path.name for path in tmp_path.iterdir()} == {*saved, topology.name}


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.slow
def test_a_file_cut_anywhere_after_a_frame_gives_its_whole_frames_and_a_warning(tmp_path, topology, name):
    frames = frames_named(name, tmp_path)
    last = frames[2]
    for kept in sorted({*range(1, len(last), 23), *range(len(last) - 24, len(last))}):
        found = read(save(tmp_path, name, b"".join(frames[:2]) + last[:kept]), topology=topology)
        assert_first_frames(found, name)
        if len(found.positions) == 2:
            has_begun = b"ATOM" in last[:kept] if name == "run.pdb" else last[:kept].strip()
            assert "last frame" in " ".join(found.warnings) or not has_begun, kept
        else:  # only characters that carry no value are lost
            assert len(found.positions) == 3
            assert name in ("run.pdb", "run.arc") or not last[kept:].strip(), kept


@pytest.mark.parametrize("name", NAMES)
def test_a_file_cut_inside_its_first_frame_is_refused(tmp_path, topology, name):
    first = frames_named(name, tmp_path)[0]
    with pytest.raises(InputError, match="cut short"):
        read(save(tmp_path, name, first[: len(first) * 2 // 3]), topology=topology)


@pytest.mark.parametrize("name", NAMES)
def test_bytes_lost_in_the_middle_are_refused(tmp_path, topology, name):
    frames = frames_named(name, tmp_path)
    frames[1] = frames[1][: len(frames[1]) // 8 * 4]
    with pytest.raises(InputError, match=r"(?i)frame \d"):
        read(save(tmp_path, name, b"".join(frames)), topology=topology)


@pytest.mark.parametrize("name", NAMES)
def test_frames_written_after_the_count_are_not_read(tmp_path, topology, name):
    frames = frames_named(name, tmp_path)
    source = open_source(save(tmp_path, name, b"".join(frames[:2])), {"topology": topology})
    save(tmp_path, name, b"".join(frames))
    assert len(source.read(source.variable("positions"))) == 2


def test_a_compressed_file_that_is_cut_short_is_refused(tmp_path):
    with pytest.raises(InputError, match="cut short"):
        read(save(tmp_path, "run.gro.gz", gzip.compress(b"".join(frames_of(formats.gro)) * 9)[:-30]))


def test_xtc_files_of_other_atoms_joined_into_one_are_refused_before_they_are_decoded(tmp_path):
    larger = xtc_frames(tmp_path, np.tile(POSITIONS, (1, 50, 1)))
    with pytest.raises(InputError, match="frame 4 has 550 atoms"):
        read(save(tmp_path, "joined.xtc", b"".join(xtc_frames(tmp_path) + larger)))


def test_a_half_written_xtc_frame_of_few_atoms_is_reported(tmp_path):
    found = read(save(tmp_path, "few.xtc", b"".join(xtc_frames(tmp_path, POSITIONS[:, :3]))[:-5]))
    assert_allclose(found.positions, POSITIONS[:3, :3], atol=1e-4)
    assert "last frame" in found.warnings[0]


def dcd_of(count, extra=b"", **header):
    return formats.dcd_header(**header) + b"".join(map(formats.dcd_frame, POSITIONS[:count], BOXES)) + extra


PSF = "PSF\n\n       1 !NTITLE\n REMARKS\n\n       2 !NATOM\n" + "".join(
    f"{atom:8} A    1    MOL  C    C      0.000000       12.0110           0\n" for atom in (1, 2)
)
DATA = "title\n\n2 atoms\n1 bonds\n0 9 xlo xhi\n\nAtoms # bond\n\n1 1 1 0 0 0\n"


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("run.dcd", dcd_of(2, frames=4), "4 frames, but it holds 2"),
        ("run.dcd", dcd_of(2, b"0\0\0\0", frames=4), "4 frames, but it holds 2"),
        ("HISTORY", b"".join(frames_of(formats.history)).replace(b"2 11\n", b"2 11 9 0\n")[:-50], "9 frames"),
        ("nmr.pdb", b"NUMMDL    20\n" + b"".join(frames_of(formats.gromacs_pdb))[:-200], "20 frames"),
        ("CONFIG", "title\n0 0 3\nC 1\n0 0 0\n", "3 atoms, but it holds 1"),
        ("a.rst7", "title\n    4\n" + formats.row(range(6), "12.7f"), "4 atoms, but it holds 2"),
        ("a.coor", struct.pack("i4d", 2, 1, 2, 3, 4), "2 atoms, but it holds 1"),
        ("data.a", DATA, "2 atoms, but it holds 1"),
        ("data.a", DATA + "2 1 1 1 0 0\n\nBonds\n", "1 bonds, but it holds 0"),
        ("a.psf", PSF[:-71], "2 atoms, but it holds 1"),
        ("a.psf", PSF + "\n       1 !NBOND: bonds\n       1", "1 bonds, but it holds 0"),
    ],
    ids=lambda value: value if isinstance(value, str) and "\n" not in value else "",
)
def test_a_file_with_less_than_its_header_declares_is_refused(tmp_path, name, content, message):
    with pytest.raises(InputError, match=f"cut short: its header declares {message}"):
        read(save(tmp_path, name, content))


def test_a_charmm_run_may_stop_before_the_frames_that_it_planned(tmp_path):
    assert read(save(tmp_path, "a.dcd", dcd_of(2, title="* RUN", frames=9))).warnings == []
    (warning,) = read(save(tmp_path, "a.dcd", dcd_of(2, b"0\0", title="* RUN", frames=9))).warnings
    assert "2 of the 9" in warning


@pytest.mark.parametrize("suffix", ["pdb", "pdbqt"])
@pytest.mark.parametrize(
    "layout",
    [
        "{cell}{atoms}END\n",
        "MODEL 1\n{cell}{atoms}",
        "MODEL 1\n{atoms}ENDMDL\n{cell}",
        "{cell}{atoms}ENDMDL\nEND\n",
    ],
)
def test_pdb_frames_may_be_divided_in_any_way(tmp_path, suffix, layout):
    charged = [pdb_atoms(points).replace("           C\n", "    +0.000 C\n") for points in POSITIONS]
    text = "".join(layout.format(cell=cryst1(b), atoms=a) for a, b in zip(charged, BOXES, strict=True))
    found = read(save(tmp_path, f"run.{suffix}", text))
    assert_allclose(found.positions, POSITIONS, atol=1e-4)
    assert_allclose(found.boxes, BOXES)
    assert found.warnings == []


@pytest.mark.parametrize("name", ["run.gro", "run.xyz", "run.arc", "dump.run"])
def test_blank_lines_between_frames_are_passed_over(tmp_path, name):
    found = read(save(tmp_path, name, b"\n".join(frames_of(WRITERS[name]))))
    assert (len(found.positions), found.warnings) == (4, [])
    assert_first_frames(found, name)


def test_each_model_of_a_pqr_is_a_frame(tmp_path):
    models = [pdb_atoms(points).replace("           C\n", "\n") for points in POSITIONS]
    found = read(save(tmp_path, "a.pqr", "".join(f"MODEL 1\n{atoms}ENDMDL\n" for atoms in models)))
    assert_allclose(found.positions, POSITIONS, atol=1e-4)


def test_structures_of_unlike_size_in_one_file_are_refused(tmp_path):
    with pytest.raises(InputError, match=r"Frame 1 .* has 3 atoms"):
        read(save(tmp_path, "a.pdb", f"{pdb_atoms(POSITIONS[0])}END\n{pdb_atoms(POSITIONS[0, :3])}END\n"))


def test_atoms_that_change_places_between_frames_are_reported(tmp_path):
    (warning,) = read(save(tmp_path, "a.xyz", "2\n\nC 0 0 0\nO 1 0 0\n2\n\nO 1 0 0\nC 0 0 0\n")).warnings
    assert "another order" in warning


def test_notes_after_the_last_frame_are_reported(tmp_path):
    found = read(save(tmp_path, "a.xyz", formats.xyz(POSITIONS[0], "") + "1341.3 1341.4\nC C\n"))
    assert (len(found.positions), "no frame" in found.warnings[0]) == (1, True)


def test_a_trajectory_that_is_taken_for_the_topology_is_reported(tmp_path):
    paths = [save(tmp_path, name, b"".join(frames_of(WRITERS[name]))) for name in ("run.gro", "run.trr")]
    (warning,) = read(*paths).warnings
    assert "run.gro was taken as the topology" in warning
    assert len(read(paths[0], save(tmp_path, "more.gro.gz", gzip.compress(paths[0].read_bytes()))).times) == 8


def test_snapshots_keep_their_times_in_any_order(tmp_path):
    paths = [save(tmp_path, f"{index}.gro", frame) for index, frame in enumerate(frames_of(formats.gro))]
    assert read(*paths).warnings == []
    found = read(*paths[::-1])
    assert (found.times, len(found.warnings)) == (TIMES[::-1], 1)


POINTS = POSITIONS[0, :4]
CONFIG = "title\n0 0\n" + "".join("C\n" + formats.row(point) for point in POINTS)
RESTART = "title\n    4\n" + formats.rows(POINTS, 6, "12.7f")


@pytest.mark.parametrize(
    ("names", "content"),
    [
        ("CONFIG REVCON CFGMIN CONFIG.old water.config REVCON_2", CONFIG),
        ("a.rst7 a.rst a.crd a.inpcrd inpcrd restrt md.rst.1", RESTART),
        ("a.crd a.trj a.x a.mdcrd", "title\n" + formats.rows(POINTS, 10, "8.3f")),
        ("a.xyz a.xyz_2 a.001 a.txyz", formats.tinker(POINTS, BOXES[0], 0)),
        ("a.coor a.ent a.pdb1", pdb_atoms(POINTS)),
        ("a.trj a.cnf a.g96", formats.gromos(POINTS, BOXES[0], 0)),
    ],
    ids=["DL_POLY", "restart", "mdcrd", "Tinker", "PDB", "GROMOS"],
)
def test_files_open_under_the_names_that_programs_give_them(tmp_path, names, content):
    topology = save(tmp_path, "top.xyz", formats.xyz(POINTS, ""))
    for name in names.split():
        assert_allclose(read(save(tmp_path, name, content), topology=topology).positions, [POINTS], atol=1e-4)


def test_a_gromacs_topology_finds_its_force_field_or_says_how_to(tmp_path, monkeypatch):
    molecule = "[ moleculetype ]\nCO 1\n[ atoms ]\n1 C 1 CO C 1 0\n2 C 1 CO O 1 0 18\n[ bonds ]\n1 2 1\n"
    path = save(tmp_path, "topol.top", f'#include "my.ff/ff.itp"\n{molecule}[ molecules ]\nCO 2\n')
    monkeypatch.setenv("GMXLIB", str(tmp_path / "share"))
    with pytest.raises(InputError, match=r"my\.ff/ff\.itp.*GMXLIB"):
        open_universe(path, "topology")
    (tmp_path / "share/my.ff").mkdir(parents=True)
    save(tmp_path, "share/my.ff/ff.itp", "[ atomtypes ]\nC 6 13.0 0.0 A 0.3 0.4\n")
    universe = open_universe(path, "topology")
    assert (universe.atoms.masses.tolist(), len(universe.bonds)) == ([13, 18, 13, 18], 2)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.xtc", "", "it is empty"),
        ("notes.txt", "some notes\n", "usual extension"),
        ("a.pdb", "some notes\n", "no atoms"),
        ("a.mdcrd", "title\n" + formats.row(range(6), "8.3f"), "needs a --topology"),
        ("a.xyz", "9" * 15 + "\n\nC 0 0 0\n", "cut short"),
    ],
)
def test_what_is_no_trajectory_is_refused_with_the_cause(tmp_path, name, content, message):
    with pytest.raises(InputError, match=message):
        read(save(tmp_path, name, content))
