import pytest

from pytest_gpuleak import settings, units


@pytest.mark.parametrize(
    ("text", "size"),
    [
        ("4096", 4096),
        ("4k", 4096),
        ("4 kB", 4000),
        ("1.5 MB", 1_500_000),
        ("64KiB", 65536),
        (" 64 kib ", 65536),
        ("2M", 2 << 20),
        ("1g", 1 << 30),
        ("1e6", 10**6),
        ("1_000", 1000),
        ("0", 0),
        ("12 B", 12),
        (4096, 4096),
        (1e3, 1000),
    ],
)
def test_sizes(text, size):
    assert units.parse_size(text) == size


@pytest.mark.parametrize(
    "text",
    [
        "1,5 MB",
        "1,000",
        "-1",
        -1,
        "nan",
        float("nan"),
        "inf",
        "1e999",
        "",
        "4 lightyears",
        True,
        [1],
    ],
)
def test_bad_sizes_are_named_with_advice(text):
    with pytest.raises(ValueError, match="write") as error:
        units.parse_size(text)
    assert repr(text) in str(error.value)


@pytest.mark.parametrize(
    ("name", "value"),
    [("runs", 0), ("warmup", "1.5"), ("max_runs", "ten"), ("max_time", 0), ("allow", "amgx.Confg")],
)
def test_bad_settings_are_named(name, value):
    with pytest.raises(settings.SettingError, match=name):
        settings.parse({name: value})


def test_closer_places_win():
    ini = settings.parse({"host_threshold": "1M", "runs": 5, "warmup": 3})
    line = settings.parse({"threshold": "2k", "device_threshold": 7, "max_runs": 4})
    resolved = settings.resolve(ini, line, marked=True)
    assert (resolved.host_threshold, resolved.device_threshold, resolved.warmup) == (2048, 7, 3)
    assert (resolved.runs, resolved.min_runs, resolved.max_runs) == (None, 4, 4)


def test_a_high_minimum_lifts_the_default_maximum():
    assert settings.resolve({"min_runs": 1000}).max_runs == 1000
