"""A user's own pipeline and model, for the config files to name."""

import time

import torch
from torch.utils.data import DataLoader, Dataset


class Slow(Dataset):
    def __len__(self):
        return 64

    def __getitem__(self, index):
        time.sleep(0.002)
        return torch.zeros(3, 32, 32), index % 3


def make_loader():
    return DataLoader(Slow(), batch_size=4)


def make_model():
    return torch.nn.Sequential(
        torch.nn.Conv2d(3, 64, 5),
        torch.nn.Conv2d(64, 64, 5),
        torch.nn.AdaptiveAvgPool2d(1),
        torch.nn.Flatten(),
        torch.nn.Linear(64, 1000),
    )
