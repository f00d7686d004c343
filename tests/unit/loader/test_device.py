"""The order of a batch's way to a simulated CUDA device, and the thread that does each part."""

import threading
import time
from contextlib import contextmanager

import pytest
import torch

from loadbench.loader.device import copied, prefetched
from loadbench.measure.usage import UsageMeter
from loadbench.schema.plan import Job

GPU = torch.device("cuda", 1)
LAUNCHING = threading.main_thread().name


class Cuda(threading.local):
    """Each thread has a current device and stream of its own, as in torch."""

    device = torch.device("cuda", 0)
    stream = "main"


class Stream:
    def __init__(self, device):
        self.device = device

    def wait_event(self, event):
        assert event.recorded


class Event:
    def __init__(self, enable_timing):
        self.recorded = False

    def record(self, stream):
        self.recorded = True


class Tensor:
    """Notes where it was pinned and copied."""

    def __init__(self, cuda, pinned=False, before_pinning=lambda: None):
        self.cuda = cuda
        self.before_pinning = before_pinning
        self.pinned = pinned
        self.is_cuda = False
        self.pinned_by = None
        self.copied_on = None

    def is_pinned(self):
        return self.pinned

    def pin_memory(self):
        self.before_pinning()
        assert self.cuda.device == GPU
        self.pinned_by = threading.current_thread().name
        return self

    def to(self, device, non_blocking):
        assert (device, non_blocking) == (GPU, True)
        self.copied_on = self.cuda.stream
        return self

    def record_stream(self, stream):
        pass


@pytest.fixture
def cuda(monkeypatch):
    cuda = Cuda()

    @contextmanager
    def on_side_stream(stream):
        cuda.stream = "side"
        yield
        cuda.stream = "main"

    monkeypatch.setattr(torch.cuda, "Stream", Stream)
    monkeypatch.setattr(torch.cuda, "Event", Event)
    monkeypatch.setattr(torch.cuda, "stream", on_side_stream)
    monkeypatch.setattr(torch.cuda, "current_stream", Stream)
    monkeypatch.setattr(torch.cuda, "set_device", lambda device: setattr(cuda, "device", device))
    monkeypatch.setattr(torch, "set_num_threads", lambda count: None)
    return cuda


def test_a_plain_loop_copies_each_batch_on_the_models_stream_when_it_is_due(cuda):
    batches = [(Tensor(cuda), Tensor(cuda)) for _ in range(2)]
    next(copied(iter(batches), GPU))
    assert [images.copied_on for images, _ in batches] == ["main", None]


@pytest.mark.parametrize(("pin_memory", "pinned"), [(True, True), (False, False)])
def test_a_batch_that_needs_no_pinning_is_copied_a_step_ahead(cuda, pin_memory, pinned):
    batches = [(Tensor(cuda, pinned), Tensor(cuda)) for _ in range(3)]
    next(prefetched(iter(batches), GPU, pin_memory))
    assert [images.copied_on for images, _ in batches] == ["side", "side", None]
    assert [images.pinned_by for images, _ in batches] == [None] * 3


def test_a_step_is_launched_while_the_next_batch_is_being_pinned(cuda):
    launched = threading.Event()

    def wait_for_the_launch():
        assert launched.wait(60)

    batches = [
        (Tensor(cuda), Tensor(cuda)),
        (Tensor(cuda, False, wait_for_the_launch), Tensor(cuda)),
    ]
    threads = set(threading.enumerate())
    delivered = []
    for images, labels in prefetched(iter(batches), GPU, pin_memory=True):
        assert images.copied_on == "side"
        assert images.pinned_by not in (None, LAUNCHING)
        delivered.append((images, labels))
        launched.set()
    assert delivered == batches
    assert set(threading.enumerate()) <= threads


def test_a_failure_to_pin_reaches_the_loop(cuda):
    def fail():
        raise RuntimeError("CUDA error: out of memory")

    batches = [(Tensor(cuda, before_pinning=fail), Tensor(cuda))]
    with pytest.raises(RuntimeError, match="out of memory"):
        list(prefetched(iter(batches), GPU, pin_memory=True))


def test_only_copies_that_were_handed_over_are_timed(cuda):
    """Timing an event that the pinning thread has yet to record would raise."""
    may_pin = threading.Event()
    batches = [(Tensor(cuda), Tensor(cuda)), (Tensor(cuda, False, may_pin.wait), Tensor(cuda))]
    copies = []
    on_device = prefetched(iter(batches), GPU, pin_memory=True, copies=copies)
    next(on_device)
    recorded = [copy.end.recorded for copy in copies]
    may_pin.set()
    assert recorded == [True]


def test_slow_pinning_counts_as_the_loaders_time_and_not_the_copys(cuda):
    def pin_slowly():
        until_s = time.thread_time() + 0.05
        while time.thread_time() < until_s:
            pass

    batches = [(Tensor(cuda, False, pin_slowly), Tensor(cuda)) for _ in range(2)]
    first_was_copied = []

    def on_fetch():
        first_was_copied.append(batches[0][0].copied_on == "side")

    meter = UsageMeter(1, "cpu", Job(device="cpu"))
    meter.first_batch_arrived(0)
    meter.queue_drained(0)
    on_device = prefetched(iter(batches), GPU, True, on_fetch)
    next(on_device)
    next(on_device)
    meter.window_ended(2)
    assert first_was_copied == [False, True]
    assert meter.usage().pin_thread_cpu_s == pytest.approx(0.1, abs=0.04)
