"""Run under `unshare -m`: makes up the sysfs tree of one AMD GPU, then runs a command.

python smi_tree.py [PATH_TO_LEAVE_OUT ...] -- COMMAND
"""

import os
import subprocess
import sys
from pathlib import Path

CARD = "/sys/devices/pci0000:00/0000:03:00.0"
NODE = "/sys/class/kfd/kfd/topology/nodes/0"
PROCESS = f"/sys/class/kfd/kfd/proc/{os.getpid()}"  # the command keeps this pid
PROPERTIES = {
    "location_id": 768,
    "domain": 0,
    "drm_render_minor": 128,
    "hive_id": 0,
    "array_count": 4,
    "simd_arrays_per_engine": 1,
    "cu_per_simd_array": 16,
}
FILES = {
    f"{CARD}/vendor": "0x1002",
    f"{CARD}/vbios_version": "x",
    f"{CARD}/mem_info_vram_used": 1 << 20,
    f"{CARD}/mem_info_vram_total": 16 << 30,
    f"{CARD}/mem_info_gtt_used": 4096,
    f"{NODE}/gpu_id": 4242,
    f"{NODE}/properties": "\n".join(f"{key} {value}" for key, value in PROPERTIES.items()),
    f"{PROCESS}/pasid": 32769,
    f"{PROCESS}/vram_4242": 2 << 20,
    f"{PROCESS}/sdma_4242": 0,
    f"{PROCESS}/stats_4242/cu_occupancy": 0,
}
LINKS = {f"/sys/class/drm/{name}": f"{CARD}/drm/{name}" for name in ("card0", "renderD128")}
LINKS |= {f"{target}/device": CARD for target in LINKS.values()}


def main():
    split = sys.argv.index("--")
    left_out, command = tuple(sys.argv[1:split]), sys.argv[split + 1 :]
    for folder in ("/sys", "/dev/shm"):
        subprocess.run(["mount", "-t", "tmpfs", "tmpfs", folder], check=True)
    for name in (*FILES, *LINKS, f"{NODE}/io_links"):
        path = Path(name)
        path.parent.mkdir(parents=True, exist_ok=True)
        if name.endswith(left_out):
            continue
        if name in FILES:
            path.write_text(f"{FILES[name]}\n")
        elif name in LINKS:
            path.symlink_to(LINKS[name])
        else:
            path.mkdir()
    os.execvp(command[0], command)


if __name__ == "__main__":
    main()
