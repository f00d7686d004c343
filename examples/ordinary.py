"""An ordinary training script, to try `loadbench profile examples/ordinary.py` on.

It knows nothing of loadbench, and needs no data: it draws its own pictures in a temporary folder.
The model is tiny, so that even a CPU outruns the loader, as a GPU would with a real model.
"""

import tempfile
from pathlib import Path

import torch
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, RandomSampler
from torchvision import transforms
from torchvision.datasets import ImageFolder

CLASSES = 10


def draw_pictures(folder):
    for number in range(200):
        path = Path(folder, f"class{number % CLASSES}", f"{number}.jpg")
        path.parent.mkdir(exist_ok=True)
        blobs = transforms.functional.to_pil_image(torch.rand(3, 150, 200))
        blobs.resize((500, 375), Image.Resampling.BICUBIC).save(path, quality=90)


def train(folder):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    steps = [
        transforms.RandomResizedCrop(160),
        transforms.ColorJitter(0.4, 0.4, 0.4, 0.1),
        transforms.ToTensor(),
    ]
    dataset = ImageFolder(folder, transforms.Compose(steps))
    sampler = RandomSampler(dataset, num_samples=50_000)
    loader = DataLoader(dataset, batch_size=32, sampler=sampler, num_workers=1)

    model = nn.Sequential(
        nn.Conv2d(3, 32, kernel_size=8, stride=8),
        nn.ReLU(),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(32, CLASSES),
    ).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for epoch in range(10):
        for images, labels in loader:
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(model(images.to(device)), labels.to(device))
            loss.backward()
            optimizer.step()
        print(f"Epoch {epoch}: loss {loss.item():.3f}")


if __name__ == "__main__":
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as pictures:
        draw_pictures(pictures)
        train(pictures)
