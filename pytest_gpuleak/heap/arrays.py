"""The memory behind the arrays of PyTorch, CuPy, JAX and RMM, which a walk of objects cannot see.

Nothing here runs a user's code: no subclass's hook, and no hook that unpacks a saved tensor.
"""

from __future__ import annotations

import ctypes
import functools
import sys
import threading
from array import array
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import chain, product
from math import inf
from types import FrameType
from typing import Any, NamedTuple

from pytest_gpuleak.heap import frames, known_types
from pytest_gpuleak.heap.known_types import imported_class
from pytest_gpuleak.meters.base import HEAP, pool_key

_CUPY, _JAX, _RMM = ("cupy", "ndarray"), ("jax._src.array", "ArrayImpl"), ("rmm", "DeviceBuffer")
_NODE_BYTES = 512  # of one node of an autograd graph, roughly
_WORD = 8
_WORDS_SEARCHED = 10  # at the start of one of PyTorch's records
_PROBE_BYTES = 12_345
_Items = Sequence[tuple[int, Any]]


class Buffer(NamedTuple):
    """Memory that one row of a snapshot keeps. Views of the same memory have the same address."""

    row: int
    address: int
    key: str  # HEAP, or the pool of a device
    size: int
    record: int = 0  # the address of the library's own record of it
    is_a_node: bool = False  # of an autograd graph
    is_in_a_graph: bool = False  # as a node, or as what a node has saved


def classes() -> tuple[Any, ...]:
    """Return the classes that this module weighs, as far as they are imported."""
    others = (cls for name in (_CUPY, _JAX, _RMM) for cls in imported_class(*name))
    return *known_types.tensors(), *others


def _word_at(address: int) -> int:
    return ctypes.c_uint64.from_address(address).value


class _StorageLayout(NamedTuple):
    """Offsets into PyTorch's records. Asking a tensor for its storage makes a Python object for
    that, which races with threads that use the tensor. Reading the records does not."""

    storage: int  # in a tensor's record
    data: int  # in a storage's record, as `size` is
    size: int
    storage_class: int  # no offset, but the first word of every storage's record: its vtable


@functools.cache
def _storage_layout() -> _StorageLayout:
    def offset_of(value: int, record: int) -> int:
        return array("Q", ctypes.string_at(record, _WORDS_SEARCHED * _WORD)).index(value) * _WORD

    torch: Any = sys.modules["torch"]
    with torch._C._DisableTorchDispatch():
        probe = torch.empty(_PROBE_BYTES, dtype=torch.uint8, device="cpu")
    storage = probe.untyped_storage()._cdata
    return _StorageLayout(
        offset_of(storage, probe._cdata),
        offset_of(probe.data_ptr(), storage),
        offset_of(_PROBE_BYTES, storage),
        _word_at(storage),
    )


def storage_signature(found: Sequence[Buffer]) -> tuple[int, int]:
    """Return how to know PyTorch's record of a storage among native blocks.

    That is the record's first word, and the index of the word that has the address of its data.
    Both are 0 if no tensor was `found`, since PyTorch may then be missing or half imported.
    """
    if not any(buffer.record for buffer in found):
        return 0, 0
    layout = _storage_layout()
    return layout.storage_class, layout.data // _WORD


def is_pytorch_busy_on_another_thread() -> bool:
    """A backward pass changes gradients and frees saved tensors without holding the GIL.

    A thread that waits in code of ours is in no native call of PyTorch's.
    """
    for thread, top in sys._current_frames().items():
        is_still = thread == threading.get_ident() or frames.is_ours(top.f_code.co_filename)
        frame: FrameType | None = None if is_still else top
        while frame:
            module = str(frame.f_globals.get("__name__"))
            if module.startswith(("torch.autograd", "torch.nn", "torch.optim")):
                return True
            frame = frame.f_back
    return False


@functools.lru_cache(maxsize=1024)
def _saved_tensor_readers(node_class: Any) -> list[Any]:
    tables = (vars(base) for base in node_class.__mro__)
    return [table[name] for table in tables for name in table if name.startswith("_raw_saved_")]


class _Tensors:
    """Weighs tensors, with their gradients and their autograd graphs."""

    def __init__(self, most_nodes: float = 0) -> None:
        self._most_nodes = most_nodes
        (self._base,) = known_types.tensors()
        self._layout = _storage_layout()
        self._nodes_seen: dict[int, Any] = {}

    def _attribute(self, tensor: Any, name: str) -> Any:
        return getattr(self._base, name).__get__(tensor)

    def storage(self, row: int, tensor: Any) -> Iterator[Buffer]:
        if not issubclass(type(tensor), self._base):
            return
        record = _word_at(self._attribute(tensor, "_cdata") + self._layout.storage)
        # A sparse tensor has no storage, and one that is only a shape has no data.
        if record and (data := _word_at(record + self._layout.data)):
            is_on_host = self._attribute(tensor, "is_cpu")
            key = HEAP if is_on_host else pool_key("torch", self._base.get_device(tensor))
            yield Buffer(row, data, key, _word_at(record + self._layout.size), record)

    def _saved_by(self, node: Any) -> Iterator[Any]:
        for reader in _saved_tensor_readers(node.__class__):
            with suppress(RuntimeError, AttributeError):  # freed, or a PyTorch without `data`
                saved = reader.__get__(node)
                for one in saved if isinstance(saved, tuple) else [saved]:
                    yield one.data
        if type(node).__name__ == "AccumulateGrad":
            yield node.variable

    def gradient_and_graph(self, row: int, tensor: Any) -> Iterator[Buffer]:
        if not self._attribute(tensor, "requires_grad") or is_pytorch_busy_on_another_thread():
            return
        if self._attribute(tensor, "is_leaf"):
            yield from self.storage(row, self._attribute(tensor, "grad"))
        waiting = [self._attribute(tensor, "grad_fn")]
        while waiting and len(self._nodes_seen) < self._most_nodes:
            node = waiting.pop()
            if node is None or id(node) in self._nodes_seen:
                continue
            self._nodes_seen[id(node)] = node
            record = _word_at(id(node) + object.__basicsize__)  # its wrapper's first field
            yield Buffer(
                row, id(node), HEAP, _NODE_BYTES, record, is_a_node=True, is_in_a_graph=True
            )
            for saved in self._saved_by(node):
                yield from (one._replace(is_in_a_graph=True) for one in self.storage(row, saved))
            waiting += (following for following, _ in node.next_functions)


def _of_tensors(groups: Sequence[_Items], most_nodes: float) -> list[Buffer]:
    """Within a group, a tensor itself comes before a graph that has only saved it."""
    found: list[Buffer] = []
    with sys.modules["torch._C"].DisableTorchFunction():
        weigher = _Tensors(most_nodes)
        for tensors, weigh in product(groups, (weigher.storage, weigher.gradient_and_graph)):
            for row, tensor in tensors:
                with suppress(RuntimeError, TypeError, AttributeError):
                    found += weigh(row, tensor)
    return found


def is_a_small_view(item: Any) -> bool:
    """Return whether this is an array or a tensor that keeps at least twice the memory it shows."""
    with suppress(RuntimeError, TypeError, AttributeError):
        if issubclass(type(item), known_types.tensors()):
            (base,) = known_types.tensors()
            with sys.modules["torch._C"].DisableTorchFunction():
                shown = base.numel(item) * base.element_size(item)
                return any(whole.size >= 2 * shown for whole in _Tensors().storage(0, item))
        for cls in (*known_types.numpy_arrays(), *imported_class(*_CUPY)):
            if issubclass(type(item), cls) and issubclass(
                type(whole := cls.base.__get__(item)), cls
            ):
                return bool(cls.nbytes.__get__(whole) >= 2 * cls.nbytes.__get__(item))
    return False


def _of_another_array(row: int, item: Any) -> Buffer | None:
    if issubclass(type(item), imported_class(*_CUPY)):
        memory = imported_class(*_CUPY)[0].data.__get__(item).mem
        return Buffer(row, memory.ptr, pool_key("cupy", memory.device_id), memory.size)
    if issubclass(type(item), imported_class(*_RMM)):
        return Buffer(row, item.ptr, pool_key("rmm", None), item.size)
    if issubclass(type(item), imported_class(*_JAX)) and not item.is_deleted():
        device = next(iter(item.sharding.device_set))
        key = HEAP if device.platform == "cpu" else pool_key("jax", device.local_hardware_id)
        return Buffer(row, id(item), key, item.nbytes)
    return None


def buffers(groups: Sequence[_Items], most_nodes: float = inf) -> list[Buffer]:
    """Return the memory behind groups of (row, object) pairs, the first group's first."""
    tensor_classes = known_types.tensors()
    tensors = [[pair for pair in g if issubclass(type(pair[1]), tensor_classes)] for g in groups]
    found = _of_tensors(tensors, most_nodes) if any(tensors) else []
    other_classes = classes()[len(tensor_classes) :]
    for row, item in chain(*groups):
        if any(type.__subclasscheck__(cls, type(item)) for cls in other_classes):
            with suppress(Exception):  # it is half made, or its device is gone
                found += filter(None, [_of_another_array(row, item)])
    return found
