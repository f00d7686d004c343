"""Open a backend the way the core does."""

from contextlib import closing

from loadbench.backend import Request, registry
from loadbench.data.dataset import open_dataset
from pictures import identify


def load_split(path, form, split="train", notify=lambda note: None, fields=None):
    paths = path if isinstance(path, list) else [path]
    return open_dataset(paths, notify, fields).split(split)[form].load(None)


def open_stream(name, data, options=None, **settings):
    backend = registry.get(name)
    backend.load()
    settings = {"batch_size": 4, "image_size": 16, "workers": backend.min_workers} | settings
    options = registry.resolve_options(name, options or {})
    return closing(backend.open(Request(data=data, options=options, **settings)))


def epoch(name, data, number=0, options=None, **settings):
    with open_stream(name, data, options, **settings) as stream:
        return list(stream.batches(number))


def numbers(name, data, **settings):
    """Identify the pictures of one pass over the data, in order of their numbers."""
    batches = epoch(name, data, train=False, **settings)
    return sorted(number for images, _ in batches for number, _ in identify(images))
