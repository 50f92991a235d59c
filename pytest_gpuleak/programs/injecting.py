"""Having another Python process run a few lines, by what the platform offers for that."""

from __future__ import annotations

import json
import os
import platform
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import psutil

from pytest_gpuleak.settings import SettingError

_DEBUGGERS = ("gdb", "cuda-gdb", "rocgdb")
_OPTIONS = ("-batch", "-nx", "-q")
# The debugger starts a new process and writes one of its vector registers, as every call would.
# Then it prints whether it is version 14 or later, and whether it can run Python scripts.
_TRIAL = (
    "starti",
    "set var $xmm0.v2_int64[0] = 1",
    "stepi",
    r'printf "is recent: %d\n", $_gdb_major >= 14',
    "python import ctypes; print('has Python')",
)
_FAILED_WRITE = "extended state"  # from gdb's message when it cannot write that register
_CALLS = "calls.gdb"  # written for each attach; keep_registers.py reads it by this name
_CALLS_THAT_KEEP_REGISTERS = Path(__file__).parent / "in_gdb" / "keep_registers.py"
# The debugger is to find none of the process's files, which is quick, and keeps cuda-gdb from
# taking over its GPU. It is given the two that it needs.
_BEFORE_ATTACHING = ("set auto-load off", "set sysroot /dev/null", "set confirm off")
_NEEDED = re.compile(
    r"^(\w+)-\w+ \S+ 0+ \S+ \d+ +(/.*/(?:libc[.-]|libpython|ld-musl).*)$", re.MULTILINE
)
_FIXED_ADDRESS = b"\2\0"  # as an ELF file's type
# The process is stopped anywhere, perhaps inside malloc, so these calls take none of its locks.
_PLACE_THE_CODE = """
{symbols}
handle all nostop noprint pass
set unwindonsignal on
set $run = (int (*)(long)) PyRun_SimpleString
set $code = ((long (*)(long, long, int, int, int, long)) mmap)(0, {size}, 3, 0x22, -1, 0)
restore {file} binary $code
"""
_BETWEEN_TWO_INSTRUCTIONS = "call ((int (*)(long, long)) Py_AddPendingCall)($run, $code)"
_WHILE_IT_WAITS = """
if ((int (*)(void)) PyGILState_Check)() == 0
  set $state = ((int (*)(void)) PyGILState_Ensure)()
  call $run($code)
  call ((void (*)(int)) PyGILState_Release)($state)
end
"""
_PERMISSION = (
    "this user may not attach to process {pid}. It takes the process's own user with "
    "kernel.yama.ptrace_scope=0, or root, or in a container --cap-add=SYS_PTRACE"
)


class AttachError(SettingError):
    """The attach did not work. The message says what is missing, or how the debugger failed."""


def _debugger() -> str:
    found = next(filter(None, map(shutil.which, _DEBUGGERS)), None)
    if not found:
        raise AttachError("attaching needs the package gdb, or Python 3.14 on both sides")
    return found


def _safe_script(debugger: str) -> str:
    """Return the script with which this debugger can make our calls, and spoil no register.

    Before version 14, gdb does not know every x86 processor's registers, so it is first tried on a
    throwaway process. If it cannot write them at all, a call would kill the user's process, and
    this raises. If it might overwrite those of AVX-512, the calls are wrapped in a script that puts
    them back. That needs gdb's Python, without which this raises too.
    """
    if platform.machine() != "x86_64":
        return _CALLS
    commands = (word for command in _TRIAL for word in ("-ex", command))
    trial = subprocess.run(
        [debugger, *_OPTIONS, "--readnever", *commands, sys.executable],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
    )
    can_write_registers = _FAILED_WRITE not in trial.stderr
    is_old = "is recent: 1" not in trial.stdout
    may_overwrite_some = is_old and "avx512f" in Path("/proc/cpuinfo").read_text()
    if can_write_registers and not may_overwrite_some:
        return _CALLS
    if can_write_registers and "has Python" in trial.stdout:
        return str(_CALLS_THAT_KEEP_REGISTERS)
    raise AttachError(f"{debugger} cannot save this processor's registers: install gdb 14 or later")


def _symbols(pid: int) -> Iterator[str]:
    """Yield the commands that tell a debugger where Python and the C library lie in a process."""
    maps, program = Path(f"/proc/{pid}/maps").read_text(), Path(f"/proc/{pid}/exe")
    with program.open("rb") as file:
        is_fixed = file.read(18)[16:] == _FIXED_ADDRESS
    own = next(line for line in maps.splitlines() if line.endswith(os.readlink(program)))
    yield f"add-symbol-file -readnever {program} -o 0x{0 if is_fixed else own.partition('-')[0]}"
    for start, path in _NEEDED.findall(maps):
        yield f"add-symbol-file -readnever {json.dumps(f'{root_of(pid)}{path}')} -o 0x{start}"


def _through_a_debugger(pid: int, code: Path, calls: str) -> None:
    commands, terminated = code.with_name(_CALLS), code.with_suffix(".text")
    terminated.write_bytes(code.read_bytes() + b"\0")
    placing = _PLACE_THE_CODE.format(
        symbols="\n".join(_symbols(pid)), size=terminated.stat().st_size, file=terminated.name
    )
    commands.write_text(placing + calls)
    debugger = _debugger()
    # The script attaches by itself: after the option -p, cuda-gdb 13.1 or later would not run it.
    script = code.with_name("attach.gdb")
    steps = *_BEFORE_ATTACHING, f"attach {pid}", f"source {_safe_script(debugger)}"
    script.write_text("\n".join(steps))
    # It has no time limit, and no terminal's interrupt: to end it in a call would end the process.
    done = subprocess.run(
        [debugger, *_OPTIONS, "-x", script.name],
        cwd=code.parent,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
        start_new_session=True,
    )
    if "is already traced" in done.stderr:
        raise AttachError(f"another debugger is attached to process {pid}")
    if re.search(r"^ptrace: ", done.stderr, re.MULTILINE):
        raise AttachError(_PERMISSION.format(pid=pid))
    if "PyRun_SimpleString" in done.stderr or "No symbol table" in done.stderr:
        raise AttachError(f"process {pid} is no CPython")
    if done.returncode:
        raise AttachError(f"the debugger failed: {done.stderr.strip().splitlines()[-1:]}")


def root_of(pid: int) -> Path:
    """Return the folder that is `/` to that process, which may be in a container."""
    if sys.platform != "linux":
        raise AttachError("attaching needs Linux")
    try:
        os.listdir(f"/proc/{pid}/root")
    except FileNotFoundError:
        raise AttachError(f"there is no process {pid}") from None
    except PermissionError:
        raise AttachError(_PERMISSION.format(pid=pid)) from None
    return Path(f"/proc/{pid}/root")


def at_its_next_instruction(pid: int, code: Path) -> None:
    """Have the main thread run this file when it is next in Python. The code must not raise."""
    if hasattr(sys, "remote_exec") and psutil.Process(pid).exe() == psutil.Process().exe():
        try:
            return sys.remote_exec(pid, f"/{code.relative_to(root_of(pid))}")  # type: ignore[no-any-return]
        except PermissionError:
            raise AttachError(_PERMISSION.format(pid=pid)) from None
        except (OSError, RuntimeError):
            pass  # it has remote debugging turned off, and a debugger may still do
    _through_a_debugger(pid, code, _BETWEEN_TWO_INSTRUCTIONS)


def while_it_waits(pid: int, code: Path) -> None:
    """For a main thread that has long been blocked in a system call, and so holds no lock."""
    _through_a_debugger(pid, code, _WHILE_IT_WAITS)
