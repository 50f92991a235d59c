"""`gpuleak attach`, inside the process, on a thread that ends when this is done."""

from __future__ import annotations

import atexit
import json
import os
import time
from dataclasses import replace
from pathlib import Path

from pytest_gpuleak.account.holding import holders
from pytest_gpuleak.meters import opening
from pytest_gpuleak.monitor import pausing
from pytest_gpuleak.programs.job import Job
from pytest_gpuleak.programs.processes import Process

ACCOUNT, ACCOUNT_IN_WORDS, DONE = "account", "account in words", "done"
_POLL = 0.2
_watching: list[Process] = []


def _after_fork() -> None:
    while _watching:
        _watching.pop().abandon()


os.register_at_fork(after_in_child=_after_fork)


def _give_the_account(folder: Path) -> None:
    main = pausing.MainThread()
    pausing.put_off_collections()
    try:
        with main.paused(pausing.LONGEST_PAUSE):
            found = holders()
    finally:
        pausing.allow_collections()
        main.hiding.cancel()
    (folder / ACCOUNT_IN_WORDS).write_text(str(found), "utf-8")
    (folder / ACCOUNT).write_text(json.dumps(found.to_json()))


def _watch(job: Job, seconds: float) -> None:
    job = replace(job, epoch=time.monotonic())
    process = Process(job, opening.open_for_a_program(job.meters))
    _watching.append(process)
    atexit.register(process.leave_the_job)
    try:
        process.start()
        while time.monotonic() < job.epoch + seconds and os.path.isdir(job.folder):
            time.sleep(_POLL)
        job.leave(process.finish(None), is_news=False)
    finally:
        process.leave_the_job()
        atexit.unregister(process.leave_the_job)
        _watching.remove(process)
        process.meters.close()


def serve(folder: str, seconds: float | None) -> None:
    """Give the account, or watch for so many seconds."""
    if seconds is None:
        _give_the_account(Path(folder))
    elif Process.current or _watching:
        raise RuntimeError("it is being watched already")
    else:
        _watch(Job.read(folder), seconds)
    Path(folder, DONE).touch()
