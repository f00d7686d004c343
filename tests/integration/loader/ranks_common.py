"""The loaders and the bookkeeping that the programs for two ranks share."""

import json
import os
from pathlib import Path

import torch
from torch.utils.data import DataLoader, RandomSampler
from torchvision import datasets, transforms

import loadbench

ROOT = Path(os.environ["TEST_ROOT"])
SETTINGS = {"batch_size": 2, "workers": 1, "image_size": 8}
STEPS = transforms.Compose([transforms.RandomResizedCrop(8), transforms.ToTensor()])


def stock(split="train", **settings):
    images = datasets.ImageFolder(ROOT / "folder" / split, STEPS)
    return DataLoader(images, batch_size=2, shuffle=split == "train", **settings)


def created(backend="turbo", **settings):
    data = [ROOT / "folder", ROOT / "shards"]
    return loadbench.create_loader(data, backend=backend, **SETTINGS | settings)


def training_loaders():
    return {
        "turbo": created(),
        "own recipe": created(transform=STEPS, sampler=RandomSampler(range(16))),
        "imagefolder": created("imagefolder", workers=0),
        "webdataset": created("webdataset", workers=0),
        "sped up": loadbench.speed_up(stock(num_workers=1)),
        "watched sped up": loadbench.watch(loadbench.speed_up(stock()), quiet=True),
        "watched stock": loadbench.watch(stock(), quiet=True),
        "watched turbo": loadbench.watch(created(), quiet=True),
    }


def describe(loader):
    """Tell whether a framework has left the loader fast, and watched."""
    steps = 0
    if hasattr(loader, "figures"):
        steps = loader.figures().get("steps", 0)
    return {"dataset": type(loader.dataset).__name__, "watched steps": steps}


def save(name, seen):
    path = ROOT / f"{name}-{torch.distributed.get_rank()}.json"
    path.write_text(json.dumps(seen))
