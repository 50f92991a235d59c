"""PyTorch's own list of its pool's segments and blocks."""

from __future__ import annotations

import os
import re
import sys
from collections import defaultdict
from typing import Any

from pytest_gpuleak.meters.base import LiveBlock, Segment
from pytest_gpuleak.units import KIB, MIB

_WORKSPACES = "cuBLAS's workspaces"
_SHARED = "live, and sent to another process: see torch.cuda.ipc_collect()"
_USUAL_WORKSPACES = {32 * MIB, 8 * MIB + 128 * KIB, MIB}  # Hopper's, earlier cards', and cuBLASLt's
_PAGES = {"small": 2 * MIB, "large": 20 * MIB}  # in which an expandable segment gives memory back


def _workspace_sizes() -> set[int]:
    pairs = re.findall(r":(\d+):(\d+)", os.environ.get("CUBLAS_WORKSPACE_CONFIG", ""))
    return _USUAL_WORKSPACES | {sum(int(size) * KIB * int(count) for size, count in pairs)}


def _has_sent_a_tensor() -> bool:
    """Such a tensor's block stays live until its receiver lets go. Its handle is then bytes."""
    table = getattr(sys.modules.get("torch.multiprocessing.reductions"), "shared_cache", {})
    return any(type(handle) is bytes for handle in list(table))


def _releasable(segment: dict[str, Any]) -> int:
    """Return the free bytes that can go back to the driver though the segment has live blocks."""
    if not segment.get("is_expandable"):
        return 0
    page, free = _PAGES[segment["segment_type"]], 0
    for block in (block for block in segment["blocks"] if block["state"] == "inactive"):
        start = block["address"] - segment["address"]
        free += max((start + block["size"]) // page * page - -(-start // page) * page, 0)
    return free


def by_device(cuda: Any) -> dict[int, list[Segment]]:
    """A block's purpose is a guess from its size, for when no tensor turns out to have it."""
    workspaces, otherwise = _workspace_sizes(), _SHARED * _has_sent_a_tensor()
    found = defaultdict(list)
    for segment in cuda.memory_snapshot():
        live = [
            LiveBlock(
                b["address"],
                b["size"],
                _WORKSPACES if b["requested_size"] in workspaces else otherwise,
            )
            for b in segment["blocks"]
            if b["state"] != "inactive"
        ]
        is_a_graphs = any(segment.get("segment_pool_id", ()))
        facts = segment["address"], segment["total_size"], live, _releasable(segment), is_a_graphs
        found[segment["device"]].append(Segment(*facts))
    return found
