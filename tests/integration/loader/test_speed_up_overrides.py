"""What a program changes around its dataset still counts after `speed_up`."""

import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader, get_worker_info
from torchvision import transforms as T
from torchvision.datasets import ImageFolder, folder

from loadbench import speed_up

pytestmark = pytest.mark.needs("turbo-extension")


@pytest.fixture
def dataset(tmp_path):
    (tmp_path / "black").mkdir()
    Image.new("RGB", (16, 16)).save(tmp_path / "black" / "one.jpg")
    return ImageFolder(tmp_path, T.Compose([T.CenterCrop(8), T.ToTensor()]))


def label_with_seed(worker):
    info = get_worker_info()
    info.dataset.target_transform = lambda label: info.seed


def test_a_worker_can_change_its_dataset_and_has_a_new_seed_in_each_epoch(dataset):
    loader = speed_up(DataLoader(dataset, num_workers=1, worker_init_fn=label_with_seed))
    torch.manual_seed(0)
    first = [labels.item() for _, labels in loader]
    assert [labels.item() for _, labels in loader] != first
    torch.manual_seed(0)
    assert [labels.item() for _, labels in loader] == first


def test_a_replaced_pil_loader_opens_the_files(dataset, monkeypatch):
    monkeypatch.setattr(folder, "pil_loader", lambda path: Image.new("RGB", (16, 16), "white"))
    ((images, _),) = speed_up(DataLoader(dataset))
    assert images.min() == 1
