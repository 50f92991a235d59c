"""AMD without a card: AMD's real libraries over a made-up sysfs tree, and the kernel's formats."""

import os
import struct
import subprocess
import sys
from ctypes.util import find_library
from pathlib import Path

import needs
import pytest

from pytest_gpuleak.meters import amd_smi, drm
from pytest_gpuleak.meters.base import IdleError

MIB = 1 << 20
SUITE = """
import os, pathlib
VRAM = pathlib.Path(f"/sys/class/kfd/kfd/proc/{os.getpid()}/vram_4242")
WHOLE = pathlib.Path("/sys/devices/pci0000:00/0000:03:00.0/mem_info_gtt_used")
def grow(path):
    if path.exists(): path.write_text(f"{int(path.read_text()) + (2 << 20)}\\n")
def test_leak(): grow(VRAM)
def test_clean(): grow(WHOLE)
"""


@pytest.fixture
def on_amd(project):
    """Set ROCM_PATH to test another version than the system's."""
    needs.tool(os.environ.get("ROCM_PATH") or find_library("rocm_smi64"), "ROCm SMI")
    if subprocess.run(["unshare", "-m", "mount", "-t", "tmpfs", "tmpfs", "/sys"]).returncode:
        pytest.skip("mounting is refused")
    tree = Path(__file__).with_name("amd") / "smi_tree.py"

    def run(*arguments, without=(), unshare=(), **keywords):
        prefix = ["unshare", "-m", *unshare, sys.executable, tree, *without, "--"]
        return project.write(SUITE).check(*arguments, prefix=prefix, **keywords)

    return run


@pytest.fixture
def with_host_pids():
    if os.readlink("/proc/self/ns/pid") != "pid:[4026531836]":
        pytest.skip("ROCm SMI is not used in a container")


def test_a_leak_is_convicted_through_rocm_smi(on_amd, with_host_pids):
    outcome = on_amd("--gpuleak-require=rocm")
    assert outcome.verdicts == {"test_leak": "leak", "test_clean": "clean"}
    growth = outcome["test_leak"]["growth"][0]
    assert (growth["meter"], growth["kind"], growth["per_run"]) == ("rocm-smi", "device", 2 * MIB)
    assert "never measured" not in outcome.output


@pytest.mark.parametrize("without", ["vram_4242", "io_links", "vendor", "properties", "pasid"])
def test_a_broken_tree_gives_a_reason_and_no_figure(on_amd, with_host_pids, without):
    outcome = on_amd("-s", "-q", without=[without])
    if outcome.meters["rocm-smi"]["measured"]:  # this version does without the file
        assert outcome.verdicts["test_leak"] == "leak"
    else:
        assert outcome.meters["rocm-smi"]["reason"]
        assert "rocm-smi" not in [growth["meter"] for growth in outcome["test_leak"]["growth"]]
        assert outcome.output.startswith("..")


def test_in_a_container_another_process_is_never_read(on_amd):
    outcome = on_amd(unshare=["--pid", "--fork", "--mount-proc"])
    assert outcome.verdicts["test_leak"] == "clean"
    assert "container" in outcome.meters["rocm-smi"]["reason"]


@pytest.mark.parametrize(
    ("library", "meter"), [("librocm_smi64", "rocm-smi"), ("libamd_smi", "amd-smi")]
)
def test_a_library_of_another_version(on_amd, with_host_pids, tmp_path, library, meter):
    (tmp_path / "lib").mkdir()
    source = "int rsmi_init(long f) { return 0; } int amdsmi_init(long f) { return 0; }"
    command = ["cc", "-shared", "-xc", "-", "-o", tmp_path / "lib" / f"{library}.so"]
    subprocess.run(command, input=source, text=True, check=True)
    outcome = on_amd(env={"ROCM_PATH": str(tmp_path)})
    assert "another version" in outcome.meters[meter]["reason"]


def test_hip_is_never_started_by_us(on_amd, project):
    needs.tool(find_library("amdhip64"), "HIP")
    project.write("import ctypes\nctypes.CDLL('libamdhip64.so')", "conftest.py")
    assert on_amd().meters["hip"]["reason"] == "the tests did not start HIP"


@pytest.mark.parametrize(("name", "size"), [(32, 224), (256, 704)])
def test_amd_smi_process_lists(name, size):
    def entry(pid):
        fields = struct.pack("=I4xQ64xQQQ", pid, pid % 2 * 999, pid * 10, 2, pid * 100)
        return (b"python".ljust(name, b"\0") + fields).ljust(size, b"\0")

    raw = (entry(7) + entry(8)).ljust(4096, b"\0")
    assert amd_smi.parse_processes(raw, 2, {7, 8}) == {7: (70, 999), 8: (80, 800)}
    with pytest.raises(IdleError, match="layout"):
        amd_smi.parse_processes(raw, 2, {9})


@pytest.mark.parametrize(
    ("text", "regions"),
    [
        ("pos:\t0\ndrm-driver:\tamdgpu\ndrm-engine-gfx:\t5 ns", {}),
        (
            "pdev:\t0000:03:00.0\npasid:\t1\nvram mem:\t2048 kB\ngtt mem:\t4 kB",
            {"vram": 2 * MIB, "gtt": 4096},
        ),
        ("drm-memory-vram:\t2048 KiB\ndrm-memory-gtt: \t8 KiB", {"vram": 2 * MIB, "gtt": 8192}),
        (
            "drm-memory-vram:\t4 KiB\namd-requested-vram:\t8 KiB\namd-evicted-vram:\t4 KiB\n"
            "amd-requested-visible-vram:\t4 KiB\namd-memory-visible-vram:\t4 KiB",
            {"vram": 8192},
        ),
        (
            "drm-total-vram:\t2 MiB\ndrm-resident-vram:\t4 KiB\ndrm-memory-vram:\t4 KiB\n"
            "drm-shared-vram:\t4 KiB\ndrm-purgeable-vram:\t4 KiB\ndrm-active-vram:\t4 KiB\n"
            "drm-total-cpu:\t0\ndrm-total-doorbell:\t4 KiB",
            {"vram": 2 * MIB, "cpu": 0},
        ),
        (
            "drm-total-local0:\t2052 KiB\ndrm-total-system0:\t100",
            {"local0": 2052 << 10, "system0": 100},
        ),
        (
            "drm-total-vram0:\t1 MiB\ndrm-total-cycles-rcs:\t99\ndrm-maxfreq-rcs:\t9 MHz",
            {"vram0": MIB},
        ),
        ("drm-resident-memory:\t3 MiB", {"memory": 3 * MIB}),
    ],
    ids=[
        "none",
        "amdgpu 5.14",
        "amdgpu 5.19",
        "amdgpu 6.4",
        "amdgpu 6.13",
        "i915",
        "xe",
        "resident",
    ],
)
def test_fdinfo_forms(text, regions):
    assert drm.parse_fdinfo(text).regions == regions


def test_fdinfo_counts_each_client_once(tmp_path):
    (tmp_path / "fd").mkdir()
    (tmp_path / "fdinfo").mkdir()
    clients = {3: ("a", 1), 4: ("a", 1), 5: ("a", 2), 6: ("b", 1), 7: None}  # 7 has just closed
    for descriptor, client in clients.items():
        (tmp_path / "fd" / str(descriptor)).symlink_to("/dev/dri/renderD128")
        if client:
            text = f"drm-pdev:\t{client[0]}\ndrm-client-id:\t{client[1]}\ndrm-total-vram:\t1 MiB\n"
            (tmp_path / "fdinfo" / str(descriptor)).write_text(text)
    assert drm.read_clients(str(tmp_path)) == {("a", "vram"): 2 * MIB, ("b", "vram"): MIB}


@pytest.mark.parametrize(("setting", "cached"), [("", 0.002), ("40", 0.04), ("soon", 0.002)])
def test_amd_smi_is_read_only_once_its_cache_has_expired(monkeypatch, setting, cached):
    monkeypatch.setenv("AMDSMI_PROCESS_INFO_CACHE_MS", setting)
    assert cached < amd_smi.cached_seconds() < 2 * cached
