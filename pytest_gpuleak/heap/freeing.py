"""How to free what a variable keeps, where that is not simply to delete the variable."""

from __future__ import annotations

from types import FrameType, TracebackType
from typing import Any

from pytest_gpuleak.heap import arrays, known_types, names, sizes

HISTORY = "Free it with %reset -f out. An error keeps its variables until the next one."
FROZEN = "Call gc.unfreeze(), and then gc.collect()."
GARBAGE = "Call gc.collect(), or break the cycle."
NATIVE = "Undo whatever registered it with native code, such as atexit.register()."
GRAPH = "Keep its .detach() or .item() instead, or delete it: it keeps an autograd graph."
ACTIVATIONS = (
    "Use a smaller batch or activation checkpointing, or torch.no_grad() if it is not trained."
)
OPTIMISER = "Delete the optimiser too: it keeps the parameters and its own state."
_TRACEBACK = "Drop the exception, or call traceback.clear_frames() on its traceback."
_VIEW = "Keep a copy instead, by .clone() or .copy(): it is a small view of a larger array."


def advice(name: str, path: list[Any]) -> str:
    """`path` leads from the variable of this name to the most that it keeps."""
    if any(type(item) in (TracebackType, FrameType) for item in path):
        return _TRACEBACK
    if arrays.is_a_small_view(path[-1]) or any(map(arrays.is_a_small_view, path[-2:-1])):
        return _VIEW
    if any(sizes.is_native_cache(type(item)) for item in path):
        return "Call its cache_clear()."
    optimisers = known_types.imported_class("torch.optim.optimizer", "Optimizer")
    if any(issubclass(type(item), optimisers) for item in path):
        return OPTIMISER
    if sizes.length(path[0]) is not None and path[1:]:
        return f"Take it out of {name}, or clear that {names.type_name(path[0])}."
    return f"Delete {name}, or set it to None."
