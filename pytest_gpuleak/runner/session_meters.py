"""The session's meters: the built-in ones, and those that the project's hooks add."""

from __future__ import annotations

import pytest

from pytest_gpuleak.meters import built_in
from pytest_gpuleak.meters.custom import CustomSource, Meter
from pytest_gpuleak.meters.meter_set import MeterSet, Selection
from pytest_gpuleak.settings import SettingError


class SessionMeters(MeterSet):
    def __init__(self, config: pytest.Config, words: tuple[str, ...]) -> None:
        super().__init__(Selection(words))
        self._config = config
        self._asked: list[object] = []
        for source in built_in():
            self.add(source)

    def add_project_hooks(self) -> None:
        """Ask each conftest.py once, as collection finds them."""
        manager, hook = self._config.pluginmanager, self._config.hook
        self.steps = [impl.function for impl in hook.pytest_gpuleak_settle.get_hookimpls()]
        ask = manager.subset_hook_caller("pytest_gpuleak_meters", self._asked)
        self._asked = [impl.plugin for impl in hook.pytest_gpuleak_meters.get_hookimpls()]
        try:
            answers = [[a] if isinstance(a, Meter) else list(a) for a in ask(config=self._config)]
        except Exception as error:
            raise SettingError(f"pytest_gpuleak_meters: {type(error).__name__}: {error}") from None
        for meter in (meter for answer in answers for meter in answer):
            if not isinstance(meter, Meter):
                raise SettingError(
                    f"pytest_gpuleak_meters: {meter!r} is not a pytest_gpuleak.Meter"
                )
            self.add(CustomSource(meter))
