"""torch.compile compiles a function only so many times. Repeats must leave later tests theirs."""

from __future__ import annotations

from contextlib import suppress
from types import CodeType

from pytest_gpuleak.meters.support import imports


def _entries() -> dict[CodeType, int]:
    with suppress(Exception):  # nothing was compiled, or this PyTorch keeps its books otherwise
        seen = imports.imported("torch._dynamo.convert_frame").input_codes.seen
        entries_of = imports.imported("torch")._C._dynamo.eval_frame._debug_get_cache_entry_list
        return {code: len(entries_of(code)) for reference in seen if (code := reference())}
    return {}


class Recompiles:
    """Create it after the test's own run."""

    def __init__(self) -> None:
        self._before = {id(code): count for code, count in _entries().items()}

    def _added(self) -> dict[CodeType, int]:
        counts = ((code, n - self._before.get(id(code), n)) for code, n in _entries().items())
        return {code: count for code, count in counts if count > 0}

    def doubt(self, repeats: int) -> str | None:
        """Growth may end with the recompiles, as long as nearly every repeat makes one."""
        for code, count in self._added().items() if self._before else ():
            if count >= max(repeats - 3, 2):
                return (
                    f"torch.compile compiled {code.co_name} in each run, as it does up to a limit"
                )
        return None

    def give_back(self) -> None:
        """Single entries cannot be removed, so a function that gained some starts afresh."""
        for code in self._added():
            imports.imported("torch")._C._dynamo.eval_frame.reset_code(code)
