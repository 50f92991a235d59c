"""The one table of what particular libraries' objects hold. None of it runs a user's code."""

from __future__ import annotations

import ctypes
import sys
from contextlib import nullcontext, suppress
from typing import Any, NamedTuple

from pytest_gpuleak.explain import names

# Their records grow with every run of a test, by design.
TOOL_PACKAGES = frozenset({"_pytest", "pytest", "pluggy", "coverage", "hypothesis", "execnet"})
TOOL_MODULES_WITH_USERS_DATA = ("_pytest.mark",)  # a test's parameters stand in its marks
_RUNTIME_TABLES = {"threading._active", "threading._shutdown_locks", "subprocess._active"}
_RUNTIME_TABLES |= {"multiprocessing.process._children", "multiprocessing.util._finalizer_registry"}
_POOLS = (
    ("numba.cuda.cudadrv.driver", "HostOnlyCUDAMemoryManager"),
    ("cupy.cuda.pinned_memory", "PinnedMemoryPool"),
    ("cupy.cuda.memory", "SingleDeviceMemoryPool"),
)
_MODULES_CACHES = {"re._cache": 512, "re._cache2": 256}

# Standard types that stand for memory or a handle outside Python's heap.
_STANDARD_HANDLES = {"mmap", "PyCapsule", "FileIO", "socket", "_Pointer", "Connection"}
_STANDARD_HANDLES |= {"c_void_p", "Thread", "BaseProcess"}
_FULLY_TRACED = sys.stdlib_module_names | {"numpy"}  # tracemalloc sees all that their objects own
_TENSOR_RECORDS = 512  # bytes of PyTorch's own for each tensor
_SQLITE_CURSORS_PER_SWEEP = 200
_DEALLOC_SLOT = 52

_get_slot = ctypes.pythonapi["PyType_GetSlot"]
_get_slot.argtypes, _get_slot.restype = (ctypes.py_object, ctypes.c_int), ctypes.c_void_p
_PYTHON_DEALLOC = _get_slot(type("Plain", (), {}), _DEALLOC_SLOT)


def _class(module: str, name: str) -> tuple[Any, ...]:
    """The class, if the tests have imported its module."""
    found = (names.attributes_of(sys.modules.get(module)) or {}).get(name)
    return (found,) if issubclass(type(found), type) else ()


def arrays() -> tuple[Any, ...]:
    return _class("numpy", "ndarray")


def tensors() -> tuple[Any, ...]:
    return _class("torch._C", "TensorBase") or _class("torch._C", "_TensorBase")


def _without_subclass_hooks() -> Any:
    return sys.modules["torch._C"].DisableTorchFunction()


def is_object_array(item: object) -> bool:
    return any(
        issubclass(type(item), array) and array.dtype.__get__(item).kind == "O"
        for array in arrays()
    )


def hidden_parts(item: object) -> list[object]:
    """What an array or a tensor refers to, without telling the garbage collector."""
    for array in arrays():
        if issubclass(type(item), array):
            entries = list(array.flat.__get__(item)) if is_object_array(item) else []
            return [array.base.__get__(item), *entries]
    for tensor in tensors():
        with suppress(Exception), _without_subclass_hooks():
            return [tensor._base.__get__(item)]
    return []


class Payload(NamedTuple):
    """What an object owns where tracemalloc does not look."""

    host_bytes: int = 0
    opaque: bool = False  # there may be more, of unknown size
    on_device: bool = False


def _tensor_payload(item: object, tensor: Any) -> Payload:
    with suppress(Exception), _without_subclass_hooks():
        has_graph, on_host = tensor.grad_fn.__get__(item) is not None, tensor.is_cpu.__get__(item)
        owns_data = on_host and tensor._base.__get__(item) is None
        size = tensor.untyped_storage(item).nbytes() if owns_data else 0
        return Payload(size + _TENSOR_RECORDS, has_graph, not on_host)
    return Payload(opaque=True)  # sparse, nested and the like


def _may_own_native_memory(cls: type) -> bool:
    for base in names.of_type(cls, "__mro__"):
        if names.package_of(base) in _FULLY_TRACED:
            if names.of_type(base, "__name__") in _STANDARD_HANDLES:
                return True
        elif _get_slot(base, _DEALLOC_SLOT) != _PYTHON_DEALLOC:
            return True  # a class written in C
        elif "__del__" in names.of_type(base, "__dict__"):
            return True
    return False


class Payloads:
    """Finds payloads, and remembers the answer for each class."""

    def __init__(self) -> None:
        self._by_class: dict[int, Payload] = {}
        self._tensors = tensors()

    def of(self, item: object) -> Payload:
        cls = type(item)
        if issubclass(cls, self._tensors):
            return _tensor_payload(item, self._tensors[0])
        if id(cls) not in self._by_class:
            opaque = not issubclass(cls, type) and _may_own_native_memory(cls)
            self._by_class[id(cls)] = Payload(opaque=opaque)
        return self._by_class[id(cls)]


def native_figure(descriptor: Any, item: object) -> int:
    """An attribute that C code computes."""
    with suppress(Exception), _without_subclass_hooks() if tensors() else nullcontext():
        return int(descriptor.__get__(item))
    return 0


def host_data(item: object) -> int:
    """The bytes of a tensor on the host, which tracemalloc does not see."""
    kinds = tensors()
    return _tensor_payload(item, kinds[0]).host_bytes if issubclass(type(item), kinds) else 0


def is_bookkeeping(root: str, owner: object) -> bool:
    """Whether a table only lists what is alive, and is not why it is."""
    return root in _RUNTIME_TABLES or any(issubclass(type(owner), _class(*c)) for c in _POOLS)


def enforced_limit(root: str | None, owner: object, length: int) -> int | None:
    """The most entries that a well-known cache takes: a module's `root`, or a table of `owner`."""
    state = names.attributes_of(owner) or {}
    limit: Any = _MODULES_CACHES.get(root or "")
    if issubclass(type(owner), _class("_sqlite3", "Connection")):
        limit = _SQLITE_CURSORS_PER_SWEEP  # it lists even cursors that are long gone
    elif issubclass(type(owner), _class("logging.handlers", "BufferingHandler")):
        limit = state.get("capacity")
    elif issubclass(type(owner), _class("cachetools", "Cache")):
        with suppress(KeyError, ArithmeticError, ValueError):  # it may count bytes, or to infinity
            limit = int(state["_Cache__maxsize"] * length // state["_Cache__currsize"])
    return limit if type(limit) is int and limit > 0 else None
