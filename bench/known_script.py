"""An ordinary training script, with one fault whose cause is known. It has nothing of loadbench's.

The step takes a set time. On a GPU it multiplies matrices, and on the CPU it sleeps, which leaves
the cores to the loader as a GPU would.
"""

import argparse
import json
import time
from collections.abc import Iterable
from itertools import repeat
from pathlib import Path

import torch
from torch.utils.data import DataLoader, Subset, default_collate
from torchvision import datasets, transforms

BATCH_SIZE = 16
# Taking a batch from a worker costs a few milliseconds, which only a longer step makes negligible.
STEP_S = {"none": 0.3}
USUAL_STEP_S = 0.02
# An epoch's length, if the loader kept up.
EPOCH_S = 2.0
MIN_EPOCH_STEPS = 16
IMAGE_SIZE = 32
CEILING_S = 1.0
MATRIX_SIDE = 2048


def compute(seconds: float) -> None:
    ends = time.thread_time() + seconds
    while time.thread_time() < ends:
        pass


class Sharpen:
    def __call__(self, image):
        compute(0.003)
        return image


class AskServer:
    def __call__(self, image):
        time.sleep(0.006)
        return image


def pad_and_collate(samples):
    compute(0.05)
    return default_collate(samples)


def connect(worker: int) -> None:
    time.sleep(1.5)


def load_from_afar(path: str):
    """Stand in for slow storage, by waiting before each read."""
    time.sleep(0.006)
    return datasets.folder.default_loader(path)


# Each fault's arguments of DataLoader, as the script is written.
FAULTS = {
    "slow-transform": {"num_workers": 1},
    "sleeping-transform": {"num_workers": 2},
    "slow-collate": {"num_workers": 1, "collate_fn": pad_and_collate},
    "slow-epoch-starts": {"num_workers": 2, "worker_init_fn": connect},
    "slow-storage": {"num_workers": 2},
    "none": {"num_workers": 2, "persistent_workers": True},
    "none-short-steps": {"num_workers": 2, "persistent_workers": True},
}
# Batches that cost nothing, against which the cost of observing shows.
READY = "ready"


def steps_in(seconds: float, fault: str) -> int:
    return round(seconds / STEP_S.get(fault, USUAL_STEP_S))


def blank_batch() -> tuple[torch.Tensor, torch.Tensor]:
    return torch.zeros(BATCH_SIZE, 3, IMAGE_SIZE, IMAGE_SIZE), torch.zeros(BATCH_SIZE)


def make_loader(data: Path, fault: str, **edits: object) -> DataLoader:
    epoch_steps = max(steps_in(EPOCH_S, fault), MIN_EPOCH_STEPS)
    if fault == READY:
        return DataLoader([blank_batch()] * epoch_steps, batch_size=None)
    steps = [transforms.RandomResizedCrop(IMAGE_SIZE), transforms.ToTensor()]
    if fault == "slow-transform":
        steps.insert(1, Sharpen())
    if fault == "sleeping-transform":
        steps.insert(1, AskServer())
    files = datasets.ImageFolder(data, transforms.Compose(steps))
    if fault == "slow-storage":
        files.loader = load_from_afar
    dataset = Subset(files, [index % len(files) for index in range(epoch_steps * BATCH_SIZE)])
    return DataLoader(dataset, BATCH_SIZE, shuffle=True, **FAULTS[fault] | edits)


class Training:
    def __init__(self, fault: str, device: str = "cpu") -> None:
        self.fault = fault
        self.step_s = STEP_S.get(fault, USUAL_STEP_S)
        torch.set_num_threads(1)
        self.device = device
        self.model = torch.nn.Linear(3 * IMAGE_SIZE**2, 1).to(device)
        self.products = 0
        if device == "cuda":
            self.matrix = torch.randn(MATRIX_SIDE, MATRIX_SIDE, device=device)
            self.products = 10
            self.ceiling_images_per_s()  # The GPU warms up.
            step_s = BATCH_SIZE / self.ceiling_images_per_s()
            self.products = max(round(self.products * self.step_s / step_s), 1)

    def step(self, images: torch.Tensor) -> None:
        ends = time.perf_counter() + self.step_s
        images = images.to(self.device, non_blocking=True)
        self.model(images.flatten(1)).mean().backward()
        for _ in range(self.products):
            self.matrix @ self.matrix
        if self.device == "cpu":
            time.sleep(max(ends - time.perf_counter(), 0))

    def epoch(self, batches: Iterable) -> float:
        """Train, and return the images per second."""
        count = 0
        started = time.perf_counter()
        for images, _ in batches:
            self.step(images)
            count += len(images)
        if self.device == "cuda":
            torch.cuda.synchronize()
        return count / (time.perf_counter() - started)

    def ceiling_images_per_s(self) -> float:
        return self.epoch(repeat(blank_batch(), steps_in(CEILING_S, self.fault)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("fault", choices=[*FAULTS, READY])
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--epochs", type=int, default=1000)
    parser.add_argument("--ceiling-file", type=Path, help="save the rate without a loader here")
    parser.add_argument("--rates-file", type=Path, help="save each epoch's rate here")
    args = parser.parse_args()

    training = Training(args.fault, args.device)
    if args.ceiling_file:
        args.ceiling_file.write_text(json.dumps(training.ceiling_images_per_s()))
    loader = make_loader(args.data, args.fault)
    rates = [training.epoch(loader) for _ in range(args.epochs)]
    if args.rates_file:
        args.rates_file.write_text(json.dumps(rates))


if __name__ == "__main__":
    main()
