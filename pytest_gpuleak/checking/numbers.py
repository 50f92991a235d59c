"""The numbers of the policy. docs/verdicts.md lists them, with those of settings and trends."""

from __future__ import annotations

from pytest_gpuleak.units import KIB

# The screen
STILL_RUNS = 4  # that a meter must be still for, once it has moved
CAREFUL_RUNS, CAREFUL_SECONDS = 32, 1.0  # for a marked test, or where no exact meter has the heap

# The wait
LONG_WAIT = 10_000  # runs: hand-written caches take up to 8,192 entries, and native ones 4,096
SHORTEST_WAIT = 3.0  # seconds, for buffers that are emptied by the clock
STOP_PART, STOP_PART_AT_THE_END = 3, 10  # a stop lasts for a third of all runs, or at last a tenth
FEWEST_STILL_AT_THE_END = 2  # runs
RUNS_TO_FILL = 400  # a cache that fills within so many runs is no leak, however large
MUCH_FURTHER = 4  # an unconfirmed cause is waited for again by a test with this many times the runs
STEADY_AMOUNT = 0.03  # the standard error, as a part of the amount, that a baseline needs
SURE_ERRORS = 3  # standard errors by which an amount is surely within its baseline
FEWEST_FOR_SCATTER = 32  # runs, before an amount's scatter is trusted

# The judgement
RARE_LEAP = 64  # runs between leaps of the heap, beyond which the resident set stands for them
TOLERANCE = 0.15  # a meter may grow by this part more than its holders are weighed at
FEWEST_FOR_COUNTERS = 8  # runs that convict with no explanation, after a failure or a program's end
FEWEST_AGAINST_THE_LEDGER = 16  # runs that convict of small objects that no traced run kept
WARM_UP_BYTES = 240 * KIB  # uneven native growth up to this is not trusted when time runs out
JITTER = 64  # bytes by which equal allocations can differ
LEAST_BESIDE_DEVICE, MOST_BESIDE_DEVICE = 16 * KIB, 256 * KIB  # host bytes of a device's leak
