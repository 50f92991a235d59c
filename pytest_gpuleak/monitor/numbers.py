"""The numbers that decide a program's verdict. docs/programs.md lists them."""

from __future__ import annotations

from pytest_gpuleak.units import KIB, MIB

# Growth is a leak once it has gained more than this, by kind of memory.
LIMITS = {"host": 16 * MIB, "pinned": MIB, "device": MIB, "handles": 16}
LONG_ENOUGH = 7.0  # seconds of growth. It is under ten, since the last second is not yet trusted.
# Seconds of growth that users are told to allow. So growth that would pass its limit within them
# is looked into already.
TIME_TO_JUDGE = 10
LAST_PART = 1 / 3  # of the run, in which memory must still have risen

# Where steps are counted, less is a leak too, if it is above the threshold for each step.
FEWEST_STEPS = 8
LEAST_ON_THE_HOST = 256 * KIB  # the heap wanders by less, as small caches fill
LEAST_UNHELD, UNHELD_MARGIN = 2 * MIB, 2  # native libraries warm up by less, and more slowly

# A climb
SHORTEST_CLIMB, SHORTEST_OF_QUICK_STEPS = 2.5, 0.6  # seconds
HELD_FOR = 0.5  # seconds that a level must last, or it may be only a step in flight
EVEN_THIRD, UNEVEN_THIRD = 0.22, 0.125  # the least part of its gain that each third must have
FALLEN_FOR = 3.0  # seconds, after which memory that was given back withdraws a cause

UNHELD_PART = 0.3  # of a climb: what the holders leave is a cause of its own if it is more
STEADY_RISES, STEADY_STRETCHES = 5, 8  # with no holder, so many of these stretches must rise
MOST_VARIABLES = 200  # that a script may gain, and still only be going through its lines
