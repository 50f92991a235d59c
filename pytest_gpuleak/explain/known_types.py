"""The one table of what particular libraries' objects hold. None of it runs a user's code."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import suppress
from types import BuiltinFunctionType
from typing import Any

from pytest_gpuleak.explain import names

OURS = "pytest_gpuleak"
# Their records grow with every run of a test, by design.
TOOL_PACKAGES = {OURS, "_pytest", "pytest", "pluggy", "coverage", "hypothesis", "execnet"}
TOOL_MODULES_WITH_USERS_DATA = ("_pytest.mark",)  # a test's parameters stand in its marks
_RUNTIME_TABLES = {"threading._active", "threading._shutdown_locks", "subprocess._active"}
_RUNTIME_TABLES |= {"multiprocessing.process._children", "multiprocessing.util._finalizer_registry"}
_POOLS = (
    ("numba.cuda.cudadrv.driver", "HostOnlyCUDAMemoryManager"),
    ("cupy.cuda.pinned_memory", "PinnedMemoryPool"),
    ("cupy.cuda.memory", "SingleDeviceMemoryPool"),
)
_CUPY, _JAX, _RMM = ("cupy", "ndarray"), ("jax._src.array", "ArrayImpl"), ("rmm", "DeviceBuffer")
_MODULES_CACHES = {"re._cache": 512, "re._cache2": 256}

_STANDARD = sys.stdlib_module_names | {"numpy"}
_TENSOR_RECORDS = 512  # bytes of PyTorch's own for each tensor
_SQLITE_CURSORS_PER_SWEEP = 200

_Storage = tuple[int, str, int]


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
    return issubclass(type(item), arrays()) and arrays()[0].dtype.__get__(item).kind == "O"


def hidden_parts(item: object) -> list[object]:
    """What an array or a tensor refers to, without telling the garbage collector."""
    if issubclass(type(item), arrays()):
        entries = list(arrays()[0].flat.__get__(item)) if is_object_array(item) else []
        return [arrays()[0].base.__get__(item), *entries]
    for tensor in tensors():
        with suppress(Exception), _without_subclass_hooks():
            return [tensor._base.__get__(item)]
    return []


def has_storage(cls: type) -> bool:
    known = *arrays(), *tensors(), *_class(*_CUPY), *_class(*_JAX), *_class(*_RMM)
    return any(type.__subclasscheck__(base, cls) for base in known)


def _of_a_tensor(item: Any, tensor: Any) -> Iterator[_Storage]:
    storage, is_on_host = tensor.untyped_storage(item), tensor.is_cpu.__get__(item)
    if not tensor.is_meta.__get__(item):
        yield storage.data_ptr(), "host" if is_on_host else "device", storage.nbytes()
    if tensor.is_leaf.__get__(item) and (gradient := tensor.grad.__get__(item)) is not None:
        yield from _of_a_tensor(gradient, tensor)


def _storages(item: Any) -> Iterator[_Storage]:
    cls = type(item)
    if issubclass(cls, arrays()):
        base, size = (getattr(arrays()[0], name).__get__(item) for name in ("base", "nbytes"))
        yield from storages(base) or [(id(item if base is None else base), "host", size)]
    elif issubclass(cls, tensors()):
        with _without_subclass_hooks():
            yield from list(_of_a_tensor(item, tensors()[0]))
    elif issubclass(cls, _class(*_CUPY)):
        memory = _class(*_CUPY)[0].data.__get__(item).mem
        yield memory.ptr, "device", memory.size
    elif issubclass(cls, _class(*_RMM)):
        yield item.ptr, "device", item.size
    elif not item.is_deleted():
        is_on_host = all(device.platform == "cpu" for device in item.sharding.device_set)
        yield id(item), "host" if is_on_host else "device", item.nbytes


def storages(item: object) -> list[_Storage]:
    """The memory of an array or a tensor: a key that its views share, its place and its size."""
    with suppress(Exception):  # sparse, nested and the like
        return list(_storages(item)) if has_storage(type(item)) else []
    return []


def host_data(item: object) -> int:
    """The bytes of a tensor on the host, which tracemalloc does not see."""
    if not issubclass(type(item), tensors()):
        return 0
    own = [] if any(part is not None for part in hidden_parts(item)) else storages(item)[:1]
    return _TENSOR_RECORDS + sum(size for _, place, size in own if place == "host")


def is_bookkeeping(root: str, owner: object) -> bool:
    """Whether a table only lists what is alive, and is not why it is."""
    return root in _RUNTIME_TABLES or any(issubclass(type(owner), _class(*c)) for c in _POOLS)


def enforced_limit(root: str, owner: object, length: int) -> int:
    """The most entries of a well-known cache, or 0: a module's `root`, or a table of `owner`."""
    state = names.attributes_of(owner) or {}
    limit: Any = _MODULES_CACHES.get(root)
    if issubclass(type(owner), _class("_sqlite3", "Connection")):
        limit = _SQLITE_CURSORS_PER_SWEEP  # it lists even cursors that are long gone
    elif issubclass(type(owner), _class("logging.handlers", "BufferingHandler")):
        limit = state.get("capacity")
    elif issubclass(type(owner), _class("cachetools", "Cache")):
        with suppress(KeyError, ArithmeticError, ValueError):  # it may count bytes, or to infinity
            limit = int(state["_Cache__maxsize"] * length // state["_Cache__currsize"])
    return max(limit, 0) if type(limit) is int else 0


def may_hold_a_handle(cls: type) -> bool:
    """Whether a class from outside the standard library is written in C, or has a finalizer."""
    bases = names.of_type(cls, "__mro__")
    tables = (names.of_type(b, "__dict__") for b in bases if names.package_of(b) not in _STANDARD)
    return any("__del__" in t or type(t.get("__new__")) is BuiltinFunctionType for t in tables)
