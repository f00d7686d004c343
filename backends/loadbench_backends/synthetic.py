"""The ceiling: one batch that is already on the device, again and again."""

from collections.abc import Iterator

from loadbench.backend import Backend, Batch, Request, Stream, index_batches


class SyntheticBackend(Backend):
    formats = ("folder", "webdataset", "tfds", "huggingface")
    min_workers = 0
    reads_data = False
    streams = True
    skips_bad_files = True

    def remark(self, device: str) -> str:
        return "synthetic reads no data: it shows the ceiling, and is never recommended."

    def open(self, request: Request) -> Stream:
        return _SyntheticStream(request)


class _SyntheticStream(Stream):
    def batches(self, epoch: int) -> Iterator[Batch]:
        import torch

        request = self.request
        generator = torch.Generator().manual_seed(request.seed_for(epoch, request.rank))
        shape = (request.batch_size, 3, request.image_size, request.image_size)
        images = torch.randint(256, shape, dtype=torch.uint8, generator=generator)
        if not request.uint8:
            images = torch.randn(shape, generator=generator)
        classes = len(request.data.classes)
        labels = torch.randint(classes, (request.batch_size,), generator=generator)
        images = images.to(request.device)
        labels = labels.to(request.device)
        while request.cycle:
            yield images, labels
        for indices in index_batches(request, epoch):
            yield images[: len(indices)], labels[: len(indices)]

    def close(self) -> None:
        """Nothing runs in the background."""
