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
_TELLING, _UNSURE, _PLAIN = ".telling", ".unsure", ".plain"  # how a report's file name ends
_MOST_ALIKE = 32  # unsure reports, and plain ones: each epoch may start new loaders


class ProcessReport(NamedTuple):
    result: Result
    meters: list[MeterStatus]

    @property
    def suffix(self) -> str:
        result = self.result
        if result.verdict == "leak" or result.is_over_a_limit or result.account:
            return _TELLING
        return _UNSURE if result.verdict == "inconclusive" or result.findings else _PLAIN

    @property
    def is_telling(self) -> bool:
        return self.suffix == _TELLING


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
        given = os.environ.get("PYTHONPATH")
        others = given.split(os.pathsep) if given else []  # an empty entry is the current folder
        paths = [startup, *(path for path in others if path != startup)]
        os.environ.update({_VARIABLE: self.folder, "PYTHONPATH": os.pathsep.join(paths)})

    def remove(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)

    def leave(self, report: ProcessReport, is_news: bool) -> None:
        """Raises OSError once the job has ended."""
        data = [report.result.to_json(), [meter.to_json() for meter in report.meters]]
        draft = Path(self.folder, f"{os.getpid()}.draft")
        draft.write_text(json.dumps(data))
        draft.replace(draft.with_suffix(report.suffix))
        for suffix in {_TELLING, _UNSURE, _PLAIN} - {report.suffix}:
            draft.with_suffix(suffix).unlink(missing_ok=True)
        if is_news:
            Path(self.folder, _NEWS).touch()

    def has_news(self) -> bool:
        """Return whether some process's causes have changed since this was last asked."""
        with suppress(OSError):
            os.unlink(os.path.join(self.folder, _NEWS))
            return True
        return False

    def _latest(self, suffix: str) -> list[Path]:
        """Return the latest files of this kind, and remove the older ones."""
        dated = []
        for path in Path(self.folder).glob(f"*{suffix}"):
            with suppress(OSError):
                dated.append((path.stat().st_mtime, path))
        latest_first = [path for _, path in sorted(dated, reverse=True)]
        for path in latest_first[_MOST_ALIKE:]:
            path.unlink(missing_ok=True)
        return latest_first[:_MOST_ALIKE]

    def reports(self) -> Iterator[ProcessReport]:
        """Yield all that would fail the program, and the latest of the others."""
        telling = Path(self.folder).glob(f"*{_TELLING}")
        for path in [*telling, *self._latest(_UNSURE), *self._latest(_PLAIN)]:
            with suppress(OSError):  # its process has just renamed it
                result, meters = json.loads(path.read_text())
                yield ProcessReport(
                    Result.from_json(result), list(map(MeterStatus.from_json, meters))
                )

    def unwatched(self) -> set[str]:
        """Return why some of the program's Pythons could not watch themselves."""
        return {path.read_text() for path in Path(self.folder).glob("*.unwatched")}
