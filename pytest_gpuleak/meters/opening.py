"""Opening the meters outside pytest."""

from __future__ import annotations

from collections.abc import Iterable

from pytest_gpuleak import units
from pytest_gpuleak.meters import built_in
from pytest_gpuleak.meters.base import CHILDREN
from pytest_gpuleak.meters.custom import CustomSource, Meter
from pytest_gpuleak.meters.meter_set import MeterSet, Selection, check_names


def open_meters(wanted: str | Meter | Iterable[str | Meter], without: str = "") -> MeterSet:
    given = [wanted] if isinstance(wanted, (str, Meter)) else list(wanted)
    own = [CustomSource(meter) for meter in given if isinstance(meter, Meter)]
    names = units.parse_list([name for name in given if not isinstance(name, Meter)])
    sources = [*built_in(), *own]
    check_names("meters", (name.lstrip("-") for name in names), (s.name for s in sources))
    selection = Selection(names)
    if selection.included:
        selection.included |= {source.name for source in own}
    meters = MeterSet(selection)
    try:
        for source in sources:
            if source.name != without:
                meters.add(source)
    except BaseException:
        meters.close()
        raise
    return meters


def open_for_a_program(wanted: str) -> MeterSet:
    """Each of a program's processes watches itself, so none reads its children."""
    return open_meters(wanted or (), without=CHILDREN)


def open_for_an_account() -> MeterSet:
    """The ledgers of CUDA's calls and of AMGX's patch their libraries, and know nothing earlier."""
    meters = open_meters("-cupti,amgx,shm,os,locked", without=CHILDREN)
    meters.are_for_a_program = True
    return meters
