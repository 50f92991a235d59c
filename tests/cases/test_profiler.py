import torch
from cuda.bindings import runtime


def profile():
    activities = [torch.profiler.ProfilerActivity.CPU, torch.profiler.ProfilerActivity.CUDA]
    with torch.profiler.profile(activities=activities) as profiler:
        torch.ones(1024, device="cuda").sum().item()
    assert any(event.device_type.name == "CUDA" for event in profiler.events())


def test_before():
    assert torch.ones(4, device="cuda").sum() == 4


def test_profiles():
    profile()


def test_after():
    assert torch.ones(4, device="cuda").sum() == 4


def test_large_leak_after():
    runtime.cudaMalloc(8 << 20)  # leaks device 8388608


def test_profiles_again():
    profile()
