"""Train ResNet-18 on an image folder or shards: python examples/train.py DATA"""

import sys

import torch
from torchvision.models import resnet18

import loadbench


def train(data, epochs=10, image_size=224, batch_size=64):
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    settings = {"batch_size": batch_size, "image_size": image_size, "device": device}
    training = loadbench.create_loader(data, **settings)
    validation = loadbench.create_loader(data, train=False, **settings)
    model = resnet18(num_classes=len(training.classes)).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)

    for epoch in range(epochs):
        training.set_epoch(epoch)
        model.train()
        for images, labels in training:
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(images), labels).backward()
            optimizer.step()

        model.eval()
        correct = 0
        with torch.no_grad():
            for images, labels in validation:
                predictions = model(images).argmax(dim=1)
                correct += (predictions == labels).sum().item()
        accuracy = correct / validation.samples
        print(f"epoch {epoch}: accuracy {accuracy:.1%}")
    return accuracy


if __name__ == "__main__":
    train(sys.argv[1])
