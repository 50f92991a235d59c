"""The folder in which the processes of one program find its options and leave their results."""

from __future__ import annotations

import json
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from time import monotonic
from typing import Any, NamedTuple

from pytest_gpuleak import settings
from pytest_gpuleak.model import MeterStatus, Result

_VARIABLE = "GPULEAK_JOB"  # startup/sitecustomize.py reads it too
_OPTIONS, _NEWS = "options", "news"
_MOST_PLAIN_RESULTS = 32  # of processes with nothing to tell, such as each epoch's loaders


class ProcessReport(NamedTuple):
    result: Result
    meters: list[MeterStatus]

    @property
    def is_plain(self) -> bool:
        return self.result.verdict != "leak" and not (
            self.result.is_over_a_limit or self.result.account
        )


@dataclass
class Job:
    """The fields are what each process needs in order to watch itself."""

    name: str
    home: str | None  # the script's file
    given: dict[str, Any]  # the settings, as the user wrote them
    meters: str = ""
    step: str | None = None
    epoch: float = field(default_factory=monotonic)
    folder: str = ""

    @property
    def settings(self) -> settings.Settings:
        return settings.resolve(settings.parse(self.given), marked=True)

    def create(self, inside: str | None = None) -> None:
        self.folder = tempfile.mkdtemp(prefix="gpuleak-", dir=inside)
        Path(self.folder, _OPTIONS).write_text(json.dumps(asdict(self)))

    @classmethod
    def read(cls, folder: str) -> Job:
        return cls(**json.loads(Path(folder, _OPTIONS).read_text()) | {"folder": folder})

    @classmethod
    def inherited(cls) -> Job:
        return cls.read(os.environ[_VARIABLE])

    def hand_down(self) -> None:
        """Have every Python that this process starts import our `sitecustomize` first."""
        startup = str(Path(__file__).with_name("startup"))
        others = os.environ.get("PYTHONPATH", "").split(os.pathsep)
        paths = [startup, *(path for path in others if path and path != startup)]
        os.environ.update({_VARIABLE: self.folder, "PYTHONPATH": os.pathsep.join(paths)})

    def remove(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)

    def leave(self, report: ProcessReport, is_news: bool) -> None:
        """Raises OSError once the job has ended."""
        data = [report.result.to_json(), [meter.to_json() for meter in report.meters]]
        draft = Path(self.folder, f"{os.getpid()}.draft")
        draft.write_text(json.dumps(data))
        draft.replace(draft.with_suffix(".plain" if report.is_plain else ".telling"))
        draft.with_suffix(".telling" if report.is_plain else ".plain").unlink(missing_ok=True)
        if is_news:
            Path(self.folder, _NEWS).touch()

    def has_news(self) -> bool:
        """Return whether some process's causes have changed since this was last asked."""
        with suppress(OSError):
            os.unlink(os.path.join(self.folder, _NEWS))
            return True
        return False

    def reports(self) -> Iterator[ProcessReport]:
        """Yield those that tell something, and the latest of the others."""
        folder, plain = Path(self.folder), []
        for path in folder.glob("*.plain"):
            with suppress(OSError):
                plain.append((path.stat().st_mtime, path))
        latest_first = [path for _, path in sorted(plain, reverse=True)]
        for path in latest_first[_MOST_PLAIN_RESULTS:]:
            path.unlink(missing_ok=True)
        for path in [*folder.glob("*.telling"), *latest_first[:_MOST_PLAIN_RESULTS]]:
            with suppress(OSError):  # its process has just renamed it
                result, meters = json.loads(path.read_text())
                yield ProcessReport(
                    Result.from_json(result), list(map(MeterStatus.from_json, meters))
                )

    def unwatched(self) -> set[str]:
        """Return why some of the program's Pythons could not watch themselves."""
        return {path.read_text() for path in Path(self.folder).glob("*.unwatched")}
