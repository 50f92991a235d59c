"""Every setting's name, shape and help. Nothing here is costly to import."""

from __future__ import annotations

# name: (metavar, or None for a switch; help). `host_threshold` is `--gpuleak-host-threshold`
# on the command line and `gpuleak_host_threshold` in the ini file.
PER_TEST: dict[str, tuple[str | None, str]] = {
    "threshold": ("SIZE", "growth allowed per run, on host and device"),
    "host_threshold": ("SIZE", "host growth allowed per run (default: 1 KiB)"),
    "device_threshold": ("SIZE", "device and pinned growth allowed per run (default: 0)"),
    "warmup": ("N", "first runs, left out of the fit (default: 1)"),
    "min_runs": ("N", "fewest measured runs (default: 2, or 8 for a marked test)"),
    "max_runs": ("N", "most measured runs (default: 400)"),
    "runs": ("N", "exactly N measured runs"),
    "max_time": ("SECONDS", "time for a check after its fewest runs (default: 20)"),
    "max_growth": ("SIZE", "stop repeating at this much growth (default: 1/4 of what is free)"),
    "allow": ("LIST", "handle types whose growth is accepted, such as amgx.Config"),
    "max_cache": ("SIZE", "a slow-filling cache that would hold more is a leak (default: 256 MiB)"),
    "host_ledger": ("on|off", "patch malloc for traced runs and peak limits (default: on)"),
    "max_host_peak": ("SIZE", "fail a test whose live host memory rises by more while it runs"),
    "max_device_peak": ("SIZE", "the same for device memory"),
    "max_host_kept": ("SIZE", "fail a test whose first run leaves more host memory alive"),
    "max_device_kept": ("SIZE", "the same for device memory"),
}

PER_SESSION: dict[str, tuple[str | None, str]] = {
    "fast": (None, "do not repeat a test whose first run kept nothing"),
    "no_repeats": (None, "run no test twice: only limits on peaks and kept memory are checked"),
    "require": ("LIST", "host, device, cuda, rocm, opencl or meter names that must measure"),
    "meters": ("LIST", "use only these meters, or with a leading '-' all but these"),
    "strict": (None, "findings, inconclusive and unmeasured tests fail too"),
    "report_only": (None, "measure and report, but fail no test"),
    "baseline": ("FILE", "known leaks, which pass unless they got worse"),
    "update_baseline": (None, "write this run's leaks into the baseline"),
    "baseline_peaks": (None, "an update also records each test's peak, which may then not rise"),
    "ignore": ("PATTERN", "accept the causes whose id matches, such as 'numba.*'; repeatable"),
    "budget": ("SECONDS", "the most time that repeats may add in one process"),
    "isolate": (None, "check each test in a process of its own"),
    "json": ("FILE", "write a JSON report"),
    "html": ("FILE", "write an HTML report"),
    "opencl_layer": (None, "load the OpenCL layer at start, also without --gpuleak"),
}

ALL = PER_TEST | PER_SESSION


def flag(name: str) -> str:
    return f"--gpuleak-{name.replace('_', '-')}"


def ini_key(name: str) -> str:
    return f"gpuleak_{name}"
