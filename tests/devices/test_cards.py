"""Cards that this machine lacks. A small C library stands in for the driver, and a namespace for CuPy."""

import ctypes
import json
import os
import shutil
import subprocess
import sys
from importlib.machinery import ModuleSpec
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest

from headrace import pieces
from headrace.cli import about
from headrace.codecs import nvcomp
from headrace.codecs.registry import device_decoder
from headrace.devices import machine
from headrace.devices.cuda import cards, compatibility
from headrace.devices.cuda.cards import Card
from headrace.devices.machine import find_machine
from headrace.errors import InputError
from support import ROOT

K80, P100 = Card("K80", (3, 7), "k"), Card("P100", (6, 0), "p")
V100, T4, H100 = Card("V100", (7, 0), "v"), Card("T4", (7, 5), "t"), Card("H100", (9, 0), "h")

DRIVER = r"""
#include <stdlib.h>
#include <string.h>
static int capability(int device) { return atoi(getenv("CAPABILITIES") + 3 * device); }
int cuDriverGetVersion(int* version) { *version = atoi(getenv("DRIVER")); return 0; }
int cuInit(unsigned flags) { return *getenv("CAPABILITIES") ? 0 : 100; }
int cuDeviceGetCount(int* count) { *count = (strlen(getenv("CAPABILITIES")) + 1) / 3; return 0; }
int cuDeviceGet(int* device, int index) { *device = index; return 0; }
int cuDeviceGetName(char* name, int length, int device) { strcpy(name, "a card"); return 0; }
int cuDeviceGetUuid_v2(char* uuid, int device) { memset(uuid, 0, 16); uuid[15] = device; return 0; }
int cuDeviceGetAttribute(int* value, int attribute, int device) {
    *value = attribute == 75 ? capability(device) / 10 : attribute == 76 ? capability(device) % 10 : -1;
    return 0;
}
"""


@pytest.fixture(scope="module")
def with_driver(tmp_path_factory):
    """Runs a command under a driver of some version, with cards of some capabilities."""
    if sys.platform != "linux" or not shutil.which("cc") or not shutil.which("make"):
        pytest.skip("needs Linux, a C compiler and make")
    folder = tmp_path_factory.mktemp("driver")
    build = ["cc", "-shared", "-fPIC", "-x", "c", "-", "-o", folder / "libcuda.so.1"]
    subprocess.run(build, input=DRIVER, text=True, check=True)

    def run(version, capabilities, *command):
        variables = {"LD_LIBRARY_PATH": str(folder), "DRIVER": str(version), "CAPABILITIES": capabilities}
        return subprocess.check_output(
            command, cwd=ROOT, env=os.environ | variables | {"MAKEFLAGS": ""}, text=True
        )

    return run


@pytest.mark.parametrize(
    ("version", "capabilities", "extras"),
    [
        (13000, "90", "dev,cuda13"),
        (13000, "75", "dev,cuda13"),
        (13000, "70", "dev,cuda12"),
        (13000, "90 61", "dev,cuda12"),
        (13000, "90 37", "dev,cuda13"),
        (13000, "", "dev,cuda13"),
        (12080, "90", "dev,cuda12"),
        (11080, "70", "dev"),
    ],
)
def test_make_installs_the_extra_that_suits_the_driver_and_the_cards(
    with_driver, version, capabilities, extras
):
    commands = with_driver(version, capabilities, "make", "-n", "-B", "setup", f"PYTHON={sys.executable}")
    assert f"'.[molecular,geo,{extras}]'" in commands
    assert ("uninstall -q -y nvidia-cuda-nvrtc" in commands) == extras.endswith("cuda12")


def test_each_card_is_read_from_the_driver(with_driver):
    code = "import json; from headrace.devices.cuda.cards import *; print(json.dumps([*map(vars, visible_cards())]))"
    assert json.loads(with_driver(13000, "70 89", sys.executable, "-c", code)) == [
        {"name": "a card", "capability": [7, 0], "uuid": "00000000-0000-0000-0000-000000000000"},
        {"name": "a card", "capability": [8, 9], "uuid": "00000000-0000-0000-0000-000000000001"},
    ]


@pytest.fixture
def install(monkeypatch):
    """Sets the cards, and the CUDA versions of the driver, of CuPy (0 for no CuPy) and of the compiler."""

    def install(visible, driver=13, cupy=13, compiler=None):
        runtime = SimpleNamespace(runtimeGetVersion=lambda: 1000 * cupy, getDeviceCount=lambda: len(visible))
        cuda = SimpleNamespace(
            runtime=runtime, nvrtc=SimpleNamespace(getVersion=lambda: (compiler or cupy, 0))
        )
        module = SimpleNamespace(cuda=cuda, __spec__=ModuleSpec("cupy", None))
        monkeypatch.setitem(sys.modules, "cupy", module if cupy else None)
        monkeypatch.setattr(cards, "driver_version", lambda: 1000 * driver)
        monkeypatch.setattr(cards, "visible_cards", lambda: tuple(visible))

    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(machine, "gpu_obstacle", compatibility.gpu_obstacle.__wrapped__)
    monkeypatch.setattr(machine, "open_device", lambda label: SimpleNamespace(free_bytes=lambda: 1 << 30))
    monkeypatch.setattr(nvcomp.NvcompDecoder, "obstacle", lambda self: "")
    monkeypatch.setattr(about, "_try_a_kernel", lambda label, command: f"tried on {label}")
    return install


@pytest.mark.parametrize(
    ("card", "versions", "words"),
    [
        (V100, {}, ["V100 (compute capability 7.0)", "needs 7.5", "pip uninstall cupy-cuda13x", "[cuda12]"]),
        (V100, {"cupy": 12, "compiler": 13}, ["needs 7.5", "nvidia-cuda-nvrtc"]),
        (V100, {"cupy": 0}, ["CuPy is not installed", "[cuda12]"]),
        (T4, {"cupy": 0}, ["CuPy is not installed", "[cuda13]"]),
        (H100, {"driver": 12}, ["supports only CUDA 12", "[cuda12]"]),
        (H100, {"driver": 11, "cupy": 12}, ["update the driver"]),
        (K80, {"cupy": 12}, ["K80 (compute capability 3.7) is too old"]),
    ],
)
def test_a_card_that_cannot_run_is_refused_with_the_remedy(install, card, versions, words):
    install([card], **versions)
    with pytest.raises(InputError) as refusal:
        find_machine("cuda")
    assert find_machine("auto").kind == "cpu"
    for text in (str(refusal.value), find_machine("auto").reason, about._gpu()["GPU"]):
        assert [word for word in words if word not in text] == []


@pytest.mark.parametrize(
    ("card", "cupy", "decodes"), [(T4, 13, True), (V100, 12, True), (P100, 12, False), (H100, 12, True)]
)
def test_a_card_is_used_with_a_cuda_that_suits_it(install, card, cupy, decodes):
    install([card], cupy=cupy)
    found = find_machine()
    assert (found.kind, found.name, pieces.LZ4 not in found.decoder_obstacles) == (
        "cuda",
        card.name,
        decodes,
    )
    assert "mend it" not in about._gpu()["decoding"]


def test_an_old_card_beside_a_new_one_is_left_out_unless_it_is_asked_for(install):
    install([V100, H100])
    assert (find_machine().devices, find_machine().name) == (("cuda:1",), "H100")
    assert find_machine("auto", rank=0).devices == ("cuda:1",)
    findings = about._gpu()
    assert ("V100" in findings["left out"], findings["kernels"]) == (True, "tried on cuda:1")
    with pytest.raises(InputError, match="cannot run on V100"):
        find_machine("cuda:0,1")


def test_nvcomp_is_never_left_to_choose_its_hardware_back_end(monkeypatch):
    """The options are 64 bytes that begin with the back end, and NVCOMP_DECOMPRESS_BACKEND_CUDA is 2."""
    passed = []

    def note(kind, name, *arguments):
        passed.extend(bytes(each) for each in arguments if isinstance(each, ctypes.Structure))

    monkeypatch.setattr(nvcomp, "_call", note)
    cupy = mock.MagicMock()
    cupy.cuda.get_current_stream().ptr = cupy.empty().data.ptr = 0
    monkeypatch.setitem(sys.modules, "cupy", cupy)
    batch = mock.MagicMock(target_bytes=np.ones(1, int), in_background=lambda queue: queue(0))
    batch.addresses.return_value, batch.scratch().data.ptr = [0] * 4, 0
    device_decoder(pieces.LZ4).on_gpu(batch)
    assert passed == [bytes([2]).ljust(64, b"\0")] * 2


@pytest.mark.gpu
def test_the_driver_and_nvidia_smi_agree_on_the_cards():
    card = cards.visible_cards()[0]
    assert card.uuid in subprocess.check_output(["nvidia-smi", "-L"], text=True)
    import cupy

    assert cupy.cuda.Device(0).compute_capability == "".join(map(str, card.capability))
