"""A Lightning run with validation and checkpoints. With the argument `keep`, a callback leaks."""

import sys

import lightning
import torch


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.first, self.last = torch.nn.Linear(64, 1024), torch.nn.Linear(1024, 1)

    def training_step(self, batch, index):
        hidden = self.first(batch)  # origin
        return {"loss": self.last(hidden).square().mean(), "hidden": hidden.detach()}

    def validation_step(self, batch, index):
        self.log("loss", self.training_step(batch, index)["loss"], batch_size=len(batch))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


class Recorder(lightning.Callback):
    def __init__(self):
        self.activations = []

    def on_train_batch_end(self, trainer, module, outputs, batch, index):
        self.activations.append(outputs["hidden"])


batches = torch.utils.data.DataLoader(torch.randn(400, 64), batch_size=16)
callbacks = [Recorder()] * (sys.argv[1] == "keep")
trainer = lightning.Trainer(
    max_epochs=-1,
    max_time={"seconds": 13},
    callbacks=callbacks,
    logger=False,
    enable_progress_bar=False,
)
trainer.fit(Model(), batches, batches)
