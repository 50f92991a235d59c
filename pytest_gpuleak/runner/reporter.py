"""The plugin of the main process: it gathers results, writes the reports and sums up."""

from __future__ import annotations

import os
from collections.abc import Callable, Generator, Iterable
from dataclasses import replace
from datetime import datetime
from typing import Any

import pytest

from pytest_gpuleak.meters.support import requirements
from pytest_gpuleak.model import Finding, MeterStatus, Result
from pytest_gpuleak.native import termination
from pytest_gpuleak.ranks import launchers
from pytest_gpuleak.report import ci, files, html_report, json_report, terminal, text
from pytest_gpuleak.report.baseline import Baseline, false_renames
from pytest_gpuleak.report.run import Run
from pytest_gpuleak.runner import internals
from pytest_gpuleak.runner.setup import Setup


class Reporter:
    """Takes each result off its report, from this process or from a worker."""

    def __init__(self, config: pytest.Config, setup: Setup) -> None:
        self._config, self._setup = config, setup
        self._run = Run()
        self._run.project, self._run.every_test = config.rootpath.name, setup.every_test
        self._run.date = datetime.now().astimezone().isoformat(timespec="seconds")
        self._announced: set[str] = set()
        self._failed_to_collect = self._was_told_to_exit = False
        self.is_quiet = False  # another rank prints the same
        self._finished_tests = 0
        self._expected: list[MeterStatus] = []
        self._header_shown = self._finished = False
        self._written: list[str] = []
        # Read now: a test may change the environment, and leave it so.
        self._on_github = os.environ.get("GITHUB_ACTIONS") == "true"
        self._step_summary = os.environ.get("GITHUB_STEP_SUMMARY")
        self._outputs: dict[str, Callable[[], None]] = {}
        if json := setup.json:
            files.require_writable(json, "--gpuleak-json")
            self._outputs[f"JSON report: {json}"] = lambda: json_report.write(json, self._run)
        if html := setup.html:
            files.require_writable(html, "--gpuleak-html")
            self._outputs[f"HTML report: {html}"] = lambda: html_report.write(html, self._run)
        if setup.baseline and setup.update_baseline and not launchers.rank():
            baseline = Baseline(setup.baseline, may_be_missing=True)
            files.require_writable(setup.baseline, "--gpuleak-baseline")
            self._outputs[f"baseline: {setup.baseline}"] = lambda: baseline.update(
                self._run, setup.baseline_peaks
            )
        self._log = os.dup(1)  # pytest is not capturing now
        self._termination = termination.Termination(self._write_interrupted)
        config.add_cleanup(lambda: os.close(self._log))
        config.add_cleanup(self._termination.close)

    def _write_interrupted(self) -> None:
        self._run.interrupted, self._run.cut_short_by = True, "SIGTERM"
        self._write()
        lines = (line for line, _ in terminal.summary(self._run, 0))
        os.write(self._log, "\n".join(["", "gpuleak:", *lines, ""]).encode(errors="replace"))

    def expect(self, meters: Iterable[MeterStatus]) -> None:
        """The meters as this process finds them before any test."""
        self._expected = [replace(meter) for meter in meters]
        self._run.meters = {meter.name: replace(meter) for meter in self._expected}

    def _header(self) -> list[str]:
        if self._header_shown or not self._expected:
            return []
        self._header_shown = True
        lines = text.meter_lines(self._expected, False, self._config.get_verbosity() > 0)
        return [text.printable(f"gpuleak {line}") for line in lines]

    def pytest_report_header(self) -> list[str]:
        return self._header()

    def pytest_report_collectionfinish(self) -> list[str]:
        return self._header() if self._config.get_verbosity() >= 0 else []

    @pytest.hookimpl(trylast=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._termination.renew()
        self._finished_tests += report.when == "teardown"
        # Taken off the report, which pytest keeps for the whole session.
        payload = vars(report).pop("gpuleak", {})
        if "result" in payload:
            result = Result.from_json(payload["result"])
            self._run.add(result)
            for share in result.shares:
                if not (share.accepted or share.id in self._announced or self.is_quiet):
                    self._announced.add(share.id)
                    internals.show_line(self._config, terminal.discovery(result, share))
            self._run.add_meters(map(MeterStatus.from_json, payload["meters"]))
        for test, fixture, finding, fails in payload.get("outlived", ()):
            self._run.note_outlived(test, fixture, finding and Finding.from_json(finding), fails)

    def pytest_keyboard_interrupt(self, excinfo: pytest.ExceptionInfo[BaseException]) -> None:
        self._was_told_to_exit = excinfo.errisinstance(pytest.exit.Exception)

    def keep_place(self, result: Result) -> None:
        """For a test that is reported later than it ran."""
        self._run.add(replace(result, verdict="unmeasured", reason="its long run had not begun"))

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        self._failed_to_collect |= report.failed

    @pytest.hookimpl(optionalhook=True)
    def pytest_handlecrashitem(self, crashitem: str) -> None:
        result = self._run.get(crashitem) or Result(crashitem, "unmeasured", "its worker died")
        result.findings.append(Finding("exit-crash", "its xdist worker died during this test"))
        self._run.put(result)

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        self.add_leftovers(getattr(node, "workeroutput", {}).pop("gpuleak", ()))

    def add_leftovers(self, leftovers: Iterable[tuple[str | None, dict[str, Any]]]) -> None:
        """Findings from the session's end, when their tests have long been reported."""
        for owner, data in leftovers:
            finding, result = Finding.from_json(data), self._run.get(owner or "")
            if result:
                result.findings.append(finding)
                self._run.put(result)
            else:
                self._run.findings.append(finding)
            accepted = result is not None and (result.failed or result.baseline == "known")
            if self._setup.strict and not self._setup.report_only and not accepted:
                self._run.problems.append(
                    f"--gpuleak-strict: {finding.kind} of {owner or 'imports'}"
                )

    def _write(self) -> None:
        for what, write in self._outputs.items():
            try:
                write()
                self._written.append(what)
            except files.FileError as error:
                self._run.problems.append(str(error))

    def _append_step_summary(self, path: str) -> None:
        try:
            with open(path, "a", encoding="utf-8") as file:
                file.write(ci.step_summary(self._run))
        except OSError as error:
            self._written.append(f"the step summary could not be written: {error}")

    @pytest.hookimpl(tryfirst=True, specname="pytest_sessionfinish")
    def pytest_sessionfinish_before_junit(self) -> None:
        internals.add_junit_properties(self._config, ci.junit_suite_properties(self._run))

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> Generator[None, object, object]:
        try:
            return (yield)
        finally:
            self._finish(session)

    def _cut_short_by(self, session: pytest.Session) -> str:
        most = self._config.getoption("maxfail")
        if self._failed_to_collect:
            return "an error during collection"
        if self._was_told_to_exit:
            return "pytest.exit()"
        if most and session.testsfailed >= most and self._finished_tests < session.testscollected:
            return "-x" if most == 1 else "--maxfail"
        if session.shouldfail and self._finished_tests < session.testscollected:
            return "a failure"
        endings = {
            pytest.ExitCode.INTERRUPTED: "an interruption",
            pytest.ExitCode.INTERNAL_ERROR: "an internal error",
        }
        return endings.get(session.exitstatus, "")  # type: ignore[call-overload, no-any-return]

    def _finish(self, session: pytest.Session) -> None:
        run, status = self._run, session.exitstatus
        if status == pytest.ExitCode.USAGE_ERROR or self._config.getoption("collectonly"):
            return
        self._finished = True
        run.cut_short_by = self._cut_short_by(session)
        run.interrupted = bool(run.cut_short_by)
        if not run.interrupted:
            run.note_unused(self._setup.ignore)
        for meter in self._expected:  # only this process found out which devices are GPUs
            run.meters[meter.name].groups = meter.groups
        run.problems += requirements.unmet(self._setup.require, list(run.meters.values()))
        if not (self._setup.update_baseline or self._setup.report_only):
            run.problems += false_renames(run.causes())
        self._write()
        if self._step_summary and not self.is_quiet:
            self._append_step_summary(self._step_summary)
        if run.problems and status == pytest.ExitCode.OK:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        if not self._finished or self.is_quiet:
            return
        terminalreporter.section("gpuleak")
        for line, colour in terminal.summary(self._run, self._config.get_verbosity()):
            terminalreporter.write_line(line, **({colour: True} if colour else {}))
        for line in self._written:
            terminalreporter.write_line(text.printable(line))
        if self._on_github:
            config = self._config
            for line in ci.workflow_commands(
                self._run, config.rootpath, config.invocation_params.dir
            ):
                terminalreporter.write_line(line)
