"""A script for gdb's own Python. It runs gdb's commands in `calls.gdb`, which call functions in
the attached process, and then gives that process's main thread its vector registers back.

gdb restores registers after each call, but before version 14 it assumes Intel's layout of them.
On an AMD processor with AVX-512 it thereby overwrites some, and with them the data of a memcpy or
a numerical routine that was interrupted. The copy that is made here needs no knowledge of the
layout, so it suits any x86 processor.
"""

import ctypes
import os
import sys

import gdb

PTRACE_GETREGSET, PTRACE_SETREGSET = 0x4204, 0x4205
NT_X86_XSTATE = 0x202  # the set of all floating-point and vector registers
BUFFER_BYTES = 1 << 16  # more than any processor's registers take


class Iovec(ctypes.Structure):
    _fields_ = (("address", ctypes.c_void_p), ("length", ctypes.c_size_t))


def ptrace_registers(request: int, registers: Iovec) -> None:
    """Copy the main thread's vector registers into this buffer, or back, as the request says.

    Only the process's tracer may do that, which is why the script runs inside gdb.
    """
    main_thread = gdb.selected_inferior().pid
    numbers = map(ctypes.c_long, (request, main_thread, NT_X86_XSTATE))
    if ctypes.CDLL(None, use_errno=True).ptrace(*numbers, ctypes.byref(registers)):
        raise OSError(f"cannot copy the vector registers: {os.strerror(ctypes.get_errno())}")


def call_and_restore() -> None:
    storage = ctypes.create_string_buffer(BUFFER_BYTES)
    saved = Iovec(ctypes.addressof(storage), len(storage))
    ptrace_registers(PTRACE_GETREGSET, saved)  # the kernel also sets the true length
    try:
        gdb.execute("source calls.gdb")
    finally:
        ptrace_registers(PTRACE_SETREGSET, saved)


try:
    call_and_restore()
except Exception as error:  # gdb's exit status would not show a script's exception
    print(error, file=sys.stderr)
    gdb.execute("quit 1")
