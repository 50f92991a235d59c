"""From a decision to the result that users read."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import islice
from operator import methodcaller
from statistics import median_low

from pytest_gpuleak.checking import causes, findings
from pytest_gpuleak.checking.judging import MeterGrowth
from pytest_gpuleak.checking.policy import Policy
from pytest_gpuleak.checking.verdicts import Decision
from pytest_gpuleak.meters.base import Advisor, Layer
from pytest_gpuleak.model import Growth, Result
from pytest_gpuleak.sampling import gc_dependent, trend
from pytest_gpuleak.sampling.layers import Role, Series
from pytest_gpuleak.settings import Settings


def _growth(
    series: Series, leak: MeterGrowth | None, every: Sequence[Series], settings: Settings
) -> Growth:
    channel = series.channel
    if leak:
        found, rate, samples = leak.trend, leak.leaked, series.own
    else:
        found, samples = trend.fit(series.raw, series.allowed, final=True), series.raw
        is_stray = series.role is Role.BACKSTOP  # pages that come now and then are no rate
        rate = median_low(trend.steps_of(samples)) if is_stray else found.per_run
    threshold, per_run = settings.threshold(channel.kind), round(float(rate), 3)
    meter, kind, unit = channel.meter, channel.kind, channel.unit
    growth = Growth(meter, kind, unit, per_run, threshold, bool(leak), [*samples], channel.label)
    growth.device, growth.resolution = channel.device, channel.resolution
    growth.reserved, growth.fitted_from = channel.layer is Layer.RESERVED, found.fitted_from
    if leak and channel.is_address_space:
        for other in (one for one in every if one.channel.is_resident):
            growth.resident = round(min(max(trend.fit(other.own, 0, final=True).per_run, 0), rate))
    return growth


def _add_findings(
    result: Result, decision: Decision, every: Sequence[Series], policy: Policy
) -> None:
    probe, holders, judgement = policy.probe, policy.explainer.holders, decision.judgement
    if judgement:
        result.findings += findings.of_caches(judgement)
        result.facts += findings.facts(judgement)
    if result.verdict == "clean":
        if not result.findings:
            have_stopped = policy.explainer.was_for_a_rise and not judgement
            stopped = policy.explainer.stopped + (holders if have_stopped else [])
            stops = findings.of_a_stop(
                every, stopped, lambda n: policy.runs.number_at(probe.first + n)
            )
            result.findings += islice(stops, 1)
        result.reason = findings.what_is_ruled_out(probe, judgement)
        if policy.settings.is_marked and not result.findings:
            result.notes += findings.creeping(holders)
    if judgement:
        result.findings += findings.of_pools(judgement)


def _notes(result: Result, leaks: list[MeterGrowth], policy: Policy) -> list[str]:
    meters, explainer = policy.session.meters, policy.explainer
    advisors = meters.awake(Advisor)
    notes = [*meters.notes, policy.probe.sampler.unsettled]
    notes += meters.each(advisors, lambda meter: meter.blind_spot())
    for channel in (leak.series.channel for leak in leaks):
        own = (meter for meter in advisors if meter.name == channel.meter)
        notes += meters.each(own, methodcaller("advice", channel))
    if leaks:
        notes += explainer.notes
        if not result.origins and explainer.explained_at is not None:
            notes.append("The traced runs did not show where it was allocated")
    return list(dict.fromkeys(filter(None, notes)))


def result_of(decision: Decision, policy: Policy, known: set[str]) -> Result:
    """`known` are the holders that earlier tests were convicted of."""
    probe, settings, judgement = policy.probe, policy.settings, decision.judgement
    result = Result(policy.subject.name, decision.verdict, decision.reason, rule=decision.rule)
    leaks = judgement.leaks if judgement and decision.verdict == "leak" else []
    if probe.measured > 0:
        every = decision.series or probe.series()
        _add_findings(result, decision, every, policy)
    else:
        every = (decision.series or probe.own_run()) if decision.verdict == "clean" else []
    # The heap's series is named after whichever of its two meters has grown more.
    leaking = {leak.series.channel.key + leak.series.channel.layer.name: leak for leak in leaks}
    for series in (one for one in every if any(one.raw) or one.channel.kind == "device"):
        leak = leaking.get(series.channel.key + series.channel.layer.name) if leaks else None
        result.growth.append(_growth(leak.series if leak else series, leak, every, settings))
    result.growth.sort(
        key=lambda growth: (not growth.exceeded, not growth.exceeded and growth.unit == "count")
    )
    if judgement and leaks:
        shares = causes.causes(judgement, decision.confirmed, known, settings, policy.subject)
        result.take_causes(shares)
        result.origins = causes.ranked([o for cause in result.shares for o in cause.origins])
    result.findings[:0] = gc_dependent.findings(probe.sampler, max(probe.measured, 0))
    result.notes += _notes(result, leaks, policy)
    return result
