"""A Trainer with evaluation and checkpoints. With the argument `keep`, a callback leaks."""

import sys

import torch
from transformers import Trainer, TrainerCallback, TrainingArguments


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = torch.nn.Linear(64, 1024), torch.nn.Linear(1024, 2)

    def forward(self, features, labels):
        logits = self.last(self.first(features))  # origin
        return {"loss": torch.nn.functional.cross_entropy(logits, labels), "logits": logits}


class Recorder(TrainerCallback):
    def __init__(self):
        self.activations = []

    def on_train_begin(self, *arguments, model, **keywords):
        model.first.register_forward_hook(self.record)

    def record(self, layer, inputs, output):
        if layer.training:
            self.activations.append(output.detach())


data = [{"features": torch.randn(64), "labels": n % 2} for n in range(320)]
every = {"eval_strategy": "steps", "eval_steps": 200, "save_steps": 400, "logging_steps": 50}
quiet = {"report_to": [], "disable_tqdm": True, "save_total_limit": 1}
settings = TrainingArguments(
    "out", max_steps=2500, per_device_train_batch_size=16, **every, **quiet
)
callbacks = [Recorder()] * (sys.argv[1] == "keep")
Trainer(Model(), settings, train_dataset=data, eval_dataset=data[:64], callbacks=callbacks).train()
