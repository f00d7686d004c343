"""A training loop as PyTorch's tutorials write it, timed with nothing of loadbench."""

import time
from itertools import islice
from pathlib import Path

import torch
from torch.utils.data import DataLoader, RandomSampler
from torchvision import datasets, models, transforms

AMP_TYPES = {"off": None, "fp16": torch.float16, "bf16": torch.bfloat16}
# cuDNN chooses its kernels in the first steps, and the loss scale settles.
WARM_STEPS = {"cuda": 10, "cpu": 1}
# A DataLoader queues two batches for each worker. The third cycle is a margin.
UNTIMED_CYCLES = 3


def images_per_s(
    folder: Path,
    *,
    device: str,
    model_name: str,
    image_size: int,
    batch_size: int,
    workers: int,
    pin_memory: bool,
    channels_last: bool,
    amp: str,
    seconds: float,
) -> float:
    torch.backends.cudnn.benchmark = True
    layout = torch.channels_last if channels_last else torch.contiguous_format
    model = models.get_model(model_name).to(device, memory_format=layout)
    optimizer = torch.optim.SGD(model.parameters(), 0.01, 0.9, weight_decay=1e-4, fused=True)
    # If the scaler skipped its first step, fused SGD would go on with uninitialised momentum.
    for parameter in model.parameters():
        optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
    scaler = torch.amp.GradScaler(device, enabled=amp == "fp16")

    def step(images: torch.Tensor, labels: torch.Tensor) -> None:
        images = images.to(device, non_blocking=True).contiguous(memory_format=layout)
        labels = labels.to(device, non_blocking=True)
        with torch.autocast(device, AMP_TYPES[amp], enabled=amp != "off"):
            loss = torch.nn.functional.cross_entropy(model(images), labels)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()

    # Before the workers start, or they would fill their queue while cuDNN makes its choice.
    noise = torch.randn(batch_size, 3, image_size, image_size)
    for _ in range(WARM_STEPS[device]):
        step(noise, torch.arange(batch_size) % 2)

    batches = iter(_loader(folder, image_size, batch_size, workers, pin_memory))
    cycle_steps = max(workers, 1)
    for batch in islice(batches, UNTIMED_CYCLES * cycle_steps):
        step(*batch)

    synchronize = getattr(torch, device).synchronize
    synchronize()
    started = time.perf_counter()
    steps = 0
    while time.perf_counter() - started < seconds:
        for batch in islice(batches, cycle_steps):
            step(*batch)
            steps += 1
    synchronize()
    return steps * batch_size / (time.perf_counter() - started)


def _loader(
    folder: Path, image_size: int, batch_size: int, workers: int, pin_memory: bool
) -> DataLoader:
    recipe = [
        transforms.RandomResizedCrop(image_size),
        transforms.RandomHorizontalFlip(),
        transforms.ToTensor(),
        transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
    ]
    dataset = datasets.ImageFolder(folder, transforms.Compose(recipe))
    # One long epoch, as a real dataset would give.
    sampler = RandomSampler(dataset, num_samples=10**8)
    return DataLoader(
        dataset, batch_size, sampler=sampler, num_workers=workers, pin_memory=pin_memory
    )
