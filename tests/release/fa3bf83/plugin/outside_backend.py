"""A third party's backend, written against the contract of this release.

It overrides every hook that a reader of folders may, so that a changed call shows.
"""

from loadbench.backend import (
    CROP_RATIO,
    CROP_SCALE,
    MEAN,
    STD,
    Backend,
    ImageFiles,
    Knob,
    Problem,
    Stream,
    eval_short_side,
    index_batches,
)


class Outside(Backend):
    formats = ("folder",)
    min_workers = 0
    knobs = {
        "mode": Knob(help="How to behave", default="work", choices=("work", "fail", "refuse")),
    }

    def problem(self, data, options):
        assert data is None or isinstance(data, ImageFiles)
        if options["mode"] == "refuse":
            return Problem("it was told to refuse", "Tell it to work.")
        return None

    def caveat(self, options):
        return None

    def improvements(self):
        return []

    def remark(self, device):
        return "The outside backend loads in the calling thread."

    def computes_on(self, device):
        return False

    def shared_memory_bytes(self, request):
        return request.batch_bytes

    def environment(self, options):
        return {}

    def preload(self):
        import torchvision  # noqa: F401

    def load(self):
        super().load()

    def open(self, request):
        return OutsideStream(request)

    def stage_costs(self, request):
        return {"read+decode": 0.002, "augment": 0.001}


class OutsideStream(Stream):
    details = {"decoder": "outside"}
    order_depends_on = {"edition": 1}

    def batches(self, epoch):
        import torch

        request = self.request
        if request.options["mode"] == "fail":
            raise ValueError("it was told to fail")
        for step, indices in enumerate(index_batches(request, epoch)):
            torch.manual_seed(request.seed_for(epoch, request.rank, step))
            images = torch.stack([self._image(index) for index in indices])
            yield images, torch.tensor(request.data.labels[indices]).long()

    def _image(self, index):
        from torchvision import transforms
        from torchvision.datasets.folder import pil_loader

        request = self.request
        size = request.image_size
        if request.train:
            steps = [
                transforms.RandomResizedCrop(size, CROP_SCALE, CROP_RATIO),
                transforms.RandomHorizontalFlip(),
            ]
        else:
            steps = [transforms.Resize(eval_short_side(size)), transforms.CenterCrop(size)]
        if request.uint8:
            steps += [transforms.PILToTensor()]
        else:
            steps += [transforms.ToTensor(), transforms.Normalize(MEAN, STD)]
        return transforms.Compose(steps)(pil_loader(request.data.path(index)))

    def close(self):
        pass
