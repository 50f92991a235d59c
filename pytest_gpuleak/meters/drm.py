"""The kernel's figures for this process's DRM clients (AMD, Intel). They hold in containers."""

from __future__ import annotations

import glob
import os
import re
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

from pytest_gpuleak.meters.base import (
    Channel,
    IdleError,
    Layer,
    Reading,
    Source,
    UnavailableError,
)
from pytest_gpuleak.meters.support import process, rocm
from pytest_gpuleak.units import KIB, MIB

_SCALES = {None: 1, "kB": KIB, "KiB": KIB, "MiB": MIB}
_SIZE = re.compile(r"(\d+)\s*(kB|KiB|MiB)?")
# Best first: resident figures move on eviction, with no allocation. Never add these together.
_KEYS = [
    re.compile(pattern)
    for pattern in (
        r"drm-total-(?!cycles-)(.+)",
        r"amd-requested-(?!visible-)(.+)",
        r"drm-memory-(.+)",
        r"drm-resident-(.+)",
        r"(vram|gtt|cpu) mem",
    )
]
_NOT_MEMORY = ("gds", "gws", "oa", "doorbell", "mmioremap")


class Client(NamedTuple):
    device: str
    id: str | None
    regions: dict[str, int]


def parse_fdinfo(text: str) -> Client:
    pairs = (line.partition(":") for line in text.splitlines())
    values = {key.strip(): value.strip() for key, _, value in pairs}
    regions: dict[str, int] = {}
    for pattern in _KEYS:
        for key, value in values.items():
            region, size = pattern.fullmatch(key), _SIZE.fullmatch(value)
            if region and size and region[1] not in _NOT_MEMORY:
                regions.setdefault(region[1], int(size[1]) * _SCALES[size[2]])
    device = values.get("drm-pdev") or values.get("pdev") or values.get("drm-driver", "")
    return Client(device, values.get("drm-client-id") or values.get("pasid"), regions)


def read_clients(root: str = "/proc/self") -> Counter[tuple[str, str]]:
    """Bytes by device and region. A duplicated descriptor counts once."""
    clients = {}
    for descriptor in os.listdir(f"{root}/fd"):
        with suppress(OSError):  # closed since it was listed
            if os.readlink(f"{root}/fd/{descriptor}").startswith(("/dev/dri/", "/dev/accel/")):
                text = process.read_file(f"{root}/fdinfo/{descriptor}").decode(errors="replace")
                client = parse_fdinfo(text)
                clients[client.device, client.id or f"fd {descriptor}"] = client
    sizes: Counter[tuple[str, str]] = Counter()
    for client in clients.values():
        sizes.update({(client.device, region): size for region, size in client.regions.items()})
    return sizes


def _is_amd(node: str) -> bool:
    return os.path.realpath(f"/sys/class/drm/{os.path.basename(node)}/device/driver").endswith(
        "amdgpu"
    )


class Drm(Source):
    name = "drm"
    kind = "device"
    groups: tuple[str, ...] = ("device",)
    resolution = 2 * MIB

    def open(self) -> None:
        nodes = glob.glob("/dev/dri/renderD*")
        if not nodes:
            raise UnavailableError("no render node in /dev/dri")
        if not any(os.access(node, os.R_OK | os.W_OK) for node in nodes):
            raise UnavailableError("no permission for /dev/dri: join the render group")
        if rocm.has_driver() and any(map(_is_amd, nodes)):
            self.groups = ("device", "rocm")

    def settle(self) -> str | None:
        return rocm.synchronise()

    def read(self) -> Iterable[Reading]:
        sizes = read_clients()
        if not sizes:
            raise IdleError("this process has no DRM client with memory figures (Linux 5.14+)")
        return [
            (Channel("drm", region, "device", Layer.SYSTEM, "drm", device, 2 * MIB), size)
            for (device, region), size in sizes.items()
        ]


SOURCES = [Drm]
