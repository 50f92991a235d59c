"""What this process has allocated on a GPU, found by asking the driver about its addresses.

Every allocation has addresses in a part of the address space that the driver has reserved. So
this sees the blocks of any library, with no ledger, and however long ago they were made.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from ctypes import addressof, byref, c_int, c_size_t, c_uint64, c_void_p

from pytest_gpuleak.meters.support import cuda_driver, process
from pytest_gpuleak.units import GIB, MIB

_RESERVED = re.compile(rb"^(\w+)-(\w+) ---p 0+ 00:00 0 *$", re.MULTILINE)
_PAGE = 2 * MIB  # in which the driver hands out memory
_MOST_QUESTIONS = 400_000
_MEMORY_TYPE, _DEVICE, _RANGE_START, _RANGE_SIZE, _MAPPING_SIZE, _MAPPING_START = (
    2,
    9,
    11,
    12,
    18,
    19,
)
_ON_A_DEVICE = 2
_STACK_LIMIT, _MULTIPROCESSORS, _THREADS_OF_EACH = 0, 16, 39
_LARGEST_BESIDE_STACKS = GIB  # what a context and the modules of large libraries take at most


def _pages(known: Sequence[range]) -> Iterator[range]:
    """Yield the reserved stretches of addresses, less those that are known."""
    taken = sorted(known, key=lambda addresses: addresses.start)
    for start, end in _RESERVED.findall(process.read_file("/proc/self/maps")):
        at, stop = -(-int(start, 16) // _PAGE) * _PAGE, int(end, 16)
        for other in (other for other in taken if other.stop > at and other.start < stop):
            yield range(at, other.start)
            at = other.stop
        yield range(at, stop)


def blocks(device: int, known: Sequence[range]) -> list[range] | None:
    """Return the blocks on a device outside the known addresses; None if the driver cannot tell."""
    if not cuda_driver.is_started():
        return None
    names = _MEMORY_TYPE, _DEVICE, _RANGE_START, _RANGE_SIZE, _MAPPING_START, _MAPPING_SIZE
    answers = (c_uint64 * len(names))()
    places = (c_void_p * len(names))(*(addressof(answers) + 8 * n for n in range(len(names))))
    wanted, ask = (c_int * len(names))(*names), cuda_driver.started().cuPointerGetAttributes
    found, questions = [], 0
    for stretch in _pages(known):
        at = stretch.start
        while at < stretch.stop:
            answers[:], questions = [0] * len(names), questions + 1
            if questions > _MOST_QUESTIONS:
                return None
            has_failed = ask(len(names), wanted, places, c_uint64(at))
            kind, ordinal, range_start, range_size, mapping_start, mapping_size = answers
            end = mapping_start + mapping_size if mapping_size else range_start + range_size
            is_allocated = not has_failed and kind == _ON_A_DEVICE and end > at
            size = -(-(end - at) // _PAGE) * _PAGE if is_allocated else _PAGE
            if is_allocated and ordinal == device:
                found.append(range(at, at + size))
            at += size
    return found


def largest_context(device: int) -> int:
    """Return the most that the driver can be taken to need for itself. Threads' stacks are much."""
    if device not in cuda_driver.active_devices():
        return _LARGEST_BESIDE_STACKS
    driver, stack, counts = cuda_driver.started(), c_size_t(), (c_int(), c_int())
    with cuda_driver.sparing_captures(), cuda_driver.on_device(device):
        driver.cuCtxGetLimit(byref(stack), _STACK_LIMIT)
    for count, name in zip(counts, (_MULTIPROCESSORS, _THREADS_OF_EACH), strict=True):
        driver.cuDeviceGetAttribute(byref(count), name, device)
    return _LARGEST_BESIDE_STACKS + stack.value * counts[0].value * counts[1].value
