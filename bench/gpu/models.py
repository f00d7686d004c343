"""Models whose cost is known by construction, for `--model`. Each takes images of any size."""

import torch
from torch import nn

CLASSES = 16


class Corner(nn.Module):
    """Reads one pixel of each image, and passes it through square layers, `rows` times over."""

    def __init__(self, *, width: int, layers: int, rows: int) -> None:
        super().__init__()
        self.rows = rows
        self.first = nn.Linear(3, width)
        self.body = nn.Sequential()
        for _ in range(layers):
            self.body.extend([nn.Linear(width, width), nn.Tanh()])
        self.last = nn.Linear(width, CLASSES)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        features = self.first(images[:, :, 0, 0]).repeat(self.rows, 1, 1)
        return self.last(self.body(features).mean(0))


def light() -> nn.Module:
    """A few tiny kernels: a step takes about a millisecond."""
    return Corner(width=16, layers=0, rows=1)


def heavy() -> nn.Module:
    """A few dozen kernels, which do 1.6 TFLOP in a step of 64 images."""
    return Corner(width=4096, layers=2, rows=128)


def heavy_for_cpu() -> nn.Module:
    return Corner(width=512, layers=2, rows=16)


def many_kernels() -> nn.Module:
    """Thousands of kernels, each of which ends before the host can launch the next."""
    return Corner(width=16, layers=300, rows=1)
