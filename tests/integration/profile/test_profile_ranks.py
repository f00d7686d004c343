"""`loadbench profile` under the real torchrun, with two ranks on gloo."""

import json
import os
import subprocess
import sys
from contextlib import suppress

import psutil
import pytest
from torch.utils.data import DataLoader, DistributedSampler

SCRIPT = """
import json, os, time
import torch
from torch.utils.data import DataLoader, DistributedSampler, get_worker_info

torch.distributed.init_process_group("gloo")
rank = torch.distributed.get_rank()

class Samples:
    def __len__(self):
        return 200

    def __getitem__(self, index):
        if rank == 1:
            time.sleep(0.04)
        worker = get_worker_info()
        return index, worker.num_workers if worker else 0, os.getpid()

sampler = DistributedSampler(Samples())
loader = DataLoader(Samples(), batch_size=2, sampler=sampler)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
with open(f"rank{rank}.jsonl", "w", buffering=1) as log:
    for epoch in range(10_000):
        sampler.set_epoch(epoch)
        for indices, workers, pids in loader:
            model(indices.float()[:, None]).sum().backward()
            print(json.dumps([indices.tolist(), int(workers[0]), int(pids[0])]), file=log)
            time.sleep(0.01)
        torch.distributed.barrier()
"""


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """Return what the job printed, and each rank's batches, workers and workers' ids by step."""
    folder = tmp_path_factory.mktemp("ranks")
    (folder / "train.py").write_text(SCRIPT)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
    on_loopback = ["--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0"]
    on_loopback += ["--local-addr", "127.0.0.1"]
    profile = ["-m", "loadbench", "profile", "--budget", "5s", "train.py"]
    done = subprocess.run(
        [*torchrun, *on_loopback, *profile],
        cwd=folder,
        env={**os.environ, "GLOO_SOCKET_IFNAME": "lo"},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0, done.stderr
    ranks = []
    for rank in range(2):
        lines = (folder / f"rank{rank}.jsonl").read_text().splitlines()
        ranks.append(list(zip(*map(json.loads, lines), strict=True)))
    return " ".join(done.stdout.split()), ranks


def test_each_rank_gets_its_samplers_batches_in_order(job):
    _, ranks = job
    for rank, (batches, _, _) in enumerate(ranks):
        sampler = DistributedSampler(range(200), num_replicas=2, rank=rank)
        expected = []
        for epoch in range(len(batches) // 50 + 1):
            sampler.set_epoch(epoch)
            expected += DataLoader(range(200), batch_size=2, sampler=sampler).batch_sampler
        assert list(batches) == expected[: len(batches)]


def test_the_ranks_swap_and_stop_at_the_same_steps(job):
    _, ranks = job
    first, second = (workers for _, workers, _ in ranks)
    assert first == second
    assert len(set(first)) > 1


def test_the_slow_rank_is_named_once(job):
    printed, _ = job
    assert printed.count("Verdict") == 1
    assert "Rank 1's loader is slow" in printed


def test_no_worker_is_left(job):
    _, ranks = job
    left = []
    for pid in {pid for _, _, pids in ranks for pid in pids}:
        with suppress(psutil.NoSuchProcess):
            if psutil.Process(pid).status() != psutil.STATUS_ZOMBIE:
                left.append(pid)
    assert left == []
