"""How long `holders()` takes with transformers loaded, and with ten times as many objects."""

import time

import torch
from transformers import GPT2Config, GPT2LMHeadModel

from pytest_gpuleak import holders
from pytest_gpuleak.heap.roots import Roots
from pytest_gpuleak.heap.snapshot import Snapshot


def measure():
    objects, times = len(Snapshot(Roots())), []
    for _ in range(3):
        began = time.perf_counter()
        holders()
        times.append(time.perf_counter() - began)
    print(f"{objects:,} objects: {times[0]:.2f} s at first, and then {min(times):.2f} s")
    return objects, min(times)


if __name__ == "__main__":
    model = GPT2LMHeadModel(GPT2Config())
    optimiser = torch.optim.AdamW(model.parameters())
    loss = model(torch.ones(2, 64, dtype=torch.long)).logits.sum()
    objects, seconds = measure()
    records = [[{"id": str(n), "row": [n + 0.5]} for n in range(objects // 50)] for _ in range(113)]
    more_objects, more_seconds = measure()
    print(f"{more_objects / objects:.1f} times the objects take {more_seconds / seconds:.1f} times")
