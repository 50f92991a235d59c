"""Saving recordings and deciding them again, to test and calibrate the rules on real suites.

GPULEAK_RECORDINGS=folder pytest --gpuleak
python -m pytest_gpuleak.engine.replay folder/*.json
"""

from __future__ import annotations

import hashlib
import json
import os
import sys
from pathlib import Path

from pytest_gpuleak.engine import plan, verdict
from pytest_gpuleak.engine.case import Case
from pytest_gpuleak.engine.recording import Recording
from pytest_gpuleak.model import Result
from pytest_gpuleak.settings import Settings

_FOLDER = os.environ.get("GPULEAK_RECORDINGS")


def save_if_asked(recording: Recording, settings: Settings, result: Result) -> None:
    if _FOLDER:
        data = {"verdict": result.verdict, "recording": recording.to_json()}
        data["settings"] = vars(settings) | {"allow": sorted(settings.allow)}
        text = json.dumps(data).encode()  # it names the file: two suites can share a test's id
        Path(_FOLDER).mkdir(parents=True, exist_ok=True)
        Path(_FOLDER, f"{hashlib.sha256(text).hexdigest()[:16]}.json").write_bytes(text)


def load(path: Path) -> tuple[Case, str]:
    """With the verdict that it got when it was made."""
    data = json.loads(path.read_bytes())
    settings = Settings(**data["settings"] | {"allow": frozenset(data["settings"]["allow"])})
    return Case(Recording.from_json(data["recording"]), settings), data["verdict"]


if __name__ == "__main__":
    for file in sys.argv[1:]:
        case, was = load(Path(file))
        print(f"{case.recording.name}: was {was}, now {plan.plan(case) or verdict.verdict(case)}")
