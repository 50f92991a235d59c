"""Two simulated AMD GPUs, for AMD's real runtime: driver.c, and the sysfs tree that it reads."""

import subprocess
from pathlib import Path

MACHINE = {"GPUS": 2, "FIRST_GPU_ID": 7000, "FIRST_RENDER_MINOR": 128, "VRAM_BYTES": 16 << 30}
LIBDRM, LLVM = Path("/usr/include/libdrm"), Path("/usr/lib/llvm-19")
HOST_MEMORY, VISIBLE_VRAM, PCI_EXPRESS = 0, 1, 2
VEGA_20 = {
    "gfx_target_version": 90006,
    "vendor_id": 0x1002,
    "device_id": 0x66AF,
    "capability": 0xA280,
    "fw_version": 470,
    "sdma_fw_version": 145,
    "wave_front_size": 64,
    "max_waves_per_simd": 10,
    "lds_size_in_kb": 64,
    "max_slots_scratch_cu": 32,
    "max_engine_clk_fcompute": 1800,
    "num_cp_queues": 24,
    "num_sdma_engines": 2,
    "num_sdma_queues_per_engine": 8,
    "num_xcc": 1,
    # Cut down to four compute units.
    "array_count": 1,
    "simd_arrays_per_engine": 1,
    "cu_per_simd_array": 4,
    "simd_per_cu": 4,
    "simd_count": 16,
}


def write(path, content):
    if isinstance(content, dict):
        content = "\n".join(f"{key} {value}" for key, value in content.items())
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"{content}\n")


def write_node(topology, number, gpu_id, properties, memory, neighbours):
    node = topology / "nodes" / str(number)
    write(node / "gpu_id", gpu_id)
    write(node / "name", "vega20" if gpu_id else "")
    counts = {"mem_banks_count": 1, "io_links_count": len(neighbours)}
    write(node / "properties", properties | counts)
    write(node / "mem_banks/0/properties", memory | {"width": 64, "mem_clk_max": 1000})
    for index, neighbour in enumerate(neighbours):
        link = {"type": PCI_EXPRESS, "node_from": number, "node_to": neighbour, "weight": 20}
        write(node / f"io_links/{index}/properties", link | {"flags": 1})


def write_topology(topology):
    gpus = range(MACHINE["GPUS"])
    write(topology / "generation_id", 1)
    write(topology / "system_properties", {"platform_oem": 0, "platform_id": 0, "platform_rev": 0})
    ram = {"heap_type": HOST_MEMORY, "size_in_bytes": 32 << 30}
    write_node(topology, 0, 0, {"cpu_cores_count": 1}, ram, [1 + gpu for gpu in gpus])
    for gpu in gpus:
        own = {
            "drm_render_minor": MACHINE["FIRST_RENDER_MINOR"] + gpu,
            "location_id": (3 + gpu) << 8,  # the PCI bus
            "unique_id": 1 + gpu,
        }
        vram = {"heap_type": VISIBLE_VRAM, "size_in_bytes": MACHINE["VRAM_BYTES"]}
        write_node(topology, 1 + gpu, MACHINE["FIRST_GPU_ID"] + gpu, VEGA_20 | own, vram, [0])


def environment(folder, rocm):
    """Builds the simulation in `folder`. A process with these variables runs `rocm` on it."""
    driver = folder / "libsimulated_kfd.so"
    constants = [f"-D{name}={value}LL" for name, value in MACHINE.items()]
    (folder / "drm").symlink_to(LIBDRM)  # the kernel's header asks for <drm/drm.h>
    flags = "-shared", "-fPIC", "-pthread", f"-I{LIBDRM}", f"-I{folder}", "-Wall", "-Werror"
    source = Path(__file__).with_name("driver.c")
    subprocess.run(["cc", *flags, *constants, source, "-o", driver], check=True)
    write_topology(folder / "topology")
    (folder / "lib").mkdir()
    for library in (rocm / "lib").glob("*.so*"):
        if "LLVM" not in library.name:  # ROCm's own copy would break clang
            (folder / "lib" / library.name).symlink_to(library)
    return {
        "LD_PRELOAD": str(driver),
        "LD_LIBRARY_PATH": f"{folder / 'lib'}:{LLVM / 'lib'}",
        "ROCM_PATH": str(rocm),
        "SIMULATED_KFD_SYSFS": str(folder),
        "HSA_ENABLE_SDMA": "0",  # there is no copy engine,
        "HSA_USE_SVM": "0",  # and no shared virtual memory
    }
