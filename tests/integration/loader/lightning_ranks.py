"""Train under each of Lightning's launchers, with loaders that are made before the ranks exist."""

import os
from collections import defaultdict
from functools import partial

import pytorch_lightning as pl
import torch
from pytorch_lightning.callbacks import ModelCheckpoint
from ranks_common import ROOT, created, describe, save, training_loaders

QUIET = {
    "accelerator": "cpu",
    "logger": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
    "num_sanity_val_steps": 0,
}


class Net(pl.LightningModule):
    def __init__(self, name):
        super().__init__()
        self.name = name
        self.layer = torch.nn.Linear(1, 1)
        self.epochs = defaultdict(partial(defaultdict, list))
        self.validation = []

    def training_step(self, batches, index):
        for name, (_, labels) in batches.items():
            self.epochs[name][self.current_epoch].append(labels.tolist())
        return self.layer(torch.ones(1)).sum()

    def validation_step(self, batch, index):
        self.log("one", 1.0, on_step=True, sync_dist=True, batch_size=1)  # Waits for all ranks.
        if self.current_epoch == 1:
            self.validation.append(batch[1].tolist())

    def predict_step(self, batch, index):
        return batch[1].tolist()

    def on_train_end(self):
        loaders = self.trainer.train_dataloader
        seen = {
            "epochs": {name: list(epochs.values()) for name, epochs in self.epochs.items()},
            "lengths": {name: len(loader) for name, loader in loaders.items()},
            "loaders": {name: describe(loader) for name, loader in loaders.items()},
            "validation": self.validation,
        }
        save(self.name, seen)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)


class NetWithLoaders(Net):
    """Lightning records how a loader is built in this hook, and rebuilds it from that."""

    def train_dataloader(self):
        return training_loaders()


def trainer(strategy, **settings):
    settings.setdefault("enable_checkpointing", False)
    return pl.Trainer(max_epochs=2, devices=2, strategy=strategy, **QUIET, **settings)


def fit(strategy, **settings):
    loaders = training_loaders()
    if strategy == "ddp_fork":  # As in a notebook, where one looks at a batch first.
        list(loaders["turbo"])
    trainer(strategy, **settings).fit(Net(strategy), loaders, created(train=False))


def go_on_in_the_same_ranks():
    trainer("ddp").fit(NetWithLoaders("hook"), val_dataloaders=created(train=False))
    for name, checkpoint in {"epoch end": "end", "mid-epoch": "step=6"}.items():
        path = ROOT / f"{checkpoint}.ckpt"
        trainer("ddp").fit(Net(name), training_loaders(), created(train=False), ckpt_path=path)
    save("predict", trainer("ddp").predict(Net("predict"), created(train=False)))


class SaveFirstEpoch(pl.Callback):
    def on_train_epoch_end(self, trainer, module):
        if trainer.current_epoch == 0:
            trainer.save_checkpoint(ROOT / "end.ckpt")


if __name__ == "__main__":
    if "LOCAL_RANK" not in os.environ:  # "ddp" runs this file again as rank 1.
        fit("ddp_fork")
        fit("ddp_spawn")
    mid_epoch = ModelCheckpoint(ROOT, "{step}", every_n_train_steps=6)
    fit("ddp", callbacks=[SaveFirstEpoch(), mid_epoch], enable_checkpointing=True)
    go_on_in_the_same_ranks()
