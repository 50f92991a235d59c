"""Growth that only comes with growth elsewhere, and is no leak of its own."""

from __future__ import annotations

from collections.abc import Sequence

from pytest_gpuleak.engine.accounts import Account, Standing
from pytest_gpuleak.engine.layers import Role
from pytest_gpuleak.meters.base import HEAP
from pytest_gpuleak.units import KIB

# Host bytes that come with a leak on a device: as many as it has, but within these bounds.
_LEAST_ON_HOST, _MOST_ON_HOST = 16 * KIB, 256 * KIB


def _causes(leaks: Sequence[Account]) -> set[str]:
    return {share.id for leak in leaks for share in leak.shares}


def _has_its_own_container(account: Account, leaks: Sequence[Account]) -> bool:
    return account.piles_up and any(
        share.filling and share.counted > account.series.allowed and share.id not in _causes(leaks)
        for share in account.shares
        if share.standing is Standing.LEAK
    )


def _is_rounding(account: Account, leaks: Sequence[Account]) -> bool:
    """A driver rounds up what an exact meter has already put on its causes."""
    channel = account.series.channel
    rounded_up = account.trend.per_run <= channel.granule
    return (
        account.series.role is Role.COARSE
        and any(leak.series.channel.kind == channel.kind == "device" for leak in leaks)
        and all(s.id in _causes(leaks) or (rounded_up and not s.filling) for s in account.shares)
    )


def _comes_with_a_cache(account: Account, every: Sequence[Account]) -> bool:
    """Handles with no origin of their own belong to the device memory that a cache takes in."""
    return (
        account.series.channel.incidental
        and not any(share.filling or share.site for share in account.shares)
        and any(a.series.channel.kind == "device" and a.total(Standing.BOUNDED) for a in every)
    )


def _comes_with_a_leak(account: Account, leaks: Sequence[Account]) -> bool:
    """Incidental handles; and on the host, wrappers, graphs and addresses that a driver maps."""
    channel = account.series.channel
    elsewhere = [leak for leak in leaks if leak.series.channel.kind != "host"]
    size = sum(a.total(Standing.LEAK) for a in elsewhere if a.series.channel.unit == "bytes")
    if channel.incidental:
        return size > 0
    if channel.api == HEAP and elsewhere:
        most = min(max(size, _LEAST_ON_HOST), _MOST_ON_HOST)
        return account.series.role is not Role.EXACT or account.trend.per_run <= most
    return False


def without(accounts: Sequence[Account]) -> list[Account]:
    """The accounts that stand for themselves. They are given with the most exact first."""
    kept: list[Account] = []
    for account in accounts:
        leaks = [earlier for earlier in kept if earlier.leaks]
        is_side_effect = (
            _is_rounding(account, leaks)
            or _comes_with_a_cache(account, accounts)
            or _comes_with_a_leak(account, leaks)
        )
        if not is_side_effect or _has_its_own_container(account, leaks):
            kept.append(account)
    return kept
