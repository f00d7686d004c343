import json

import pytest

import faulty_backend
from command import loadbench
from loadbench.report.findings import data_findings, machine_findings
from loadbench.schema.machine import Gpu, GpuPlacement
from loadbench.system.gpu import _numa
from pictures import numbered_folder, odd_images, write
from simulation import World

GPU = Gpu(
    name="A100",
    count=4,
    memory_bytes=8 * 10**10,
    cuda="13",
    cudnn="9",
    tf32_convolutions=True,
    tf32_matmul=False,
)
RESULTS = World(cores=8).results()
SOUND = RESULTS.machine.model_copy(
    update={"shared_memory_bytes": 10**10, "open_files": 4096, "versions": {"libjpeg-turbo": "3"}}
)


def to_fix(findings):
    return [finding.topic for finding in findings if finding.fix]


@pytest.mark.parametrize(
    ("facts", "topics"),
    [
        ({}, []),
        ({"cpu_quota": 2.0}, ["cores"]),
        ({"shared_memory_bytes": 64 * 2**20}, ["/dev/shm"]),
        ({"open_files": 100}, ["open files"]),
        ({"environment": {"OMP_NUM_THREADS": "64"}}, ["threads"]),
        ({"versions": {}}, ["JPEG"]),
        ({"gpu_placement": [GpuPlacement(name="A100")]}, ["GPU"]),
        (
            {"gpu": GPU, "gpu_placement": [GpuPlacement(name="A100", numa_node=1, local_cpus=0)]},
            ["GPU", "NUMA"],
        ),
    ],
)
def test_each_fault_of_a_machine_gets_its_fix(facts, topics):
    assert to_fix(machine_findings(SOUND.model_copy(update=facts), 4, 10**9)) == topics


@pytest.mark.parametrize(
    ("facts", "topics"),
    [
        ({"file_system": "ext4"}, []),
        ({"file_system": "nfs4"}, ["file system"]),
        ({"file_system": "fuse.gcsfuse", "sources": {"webdataset": "*"}}, []),
        ({"file_system": "overlay"}, ["file system"]),
        ({"size_bytes": 10**12}, ["data size"]),
        ({"median_pixels": 12 * 10**6, "max_pixels": 30 * 10**6}, ["image sizes"]),
    ],
)
def test_each_fault_of_the_data_gets_its_fix(facts, topics):
    assert to_fix(data_findings(RESULTS.data.model_copy(update=facts), SOUND, 224)) == topics


def test_numa_placement_is_read_from_sysfs(tmp_path, monkeypatch):
    monkeypatch.setattr("loadbench.system.gpu.allowed_cpus", lambda: [0, 1, 32, 33, 34])
    (tmp_path / "numa_node").write_text("1\n")
    (tmp_path / "local_cpus").write_text("0000ffff,00000000\n")
    assert _numa(tmp_path) == {"numa_node": 1, "local_cpus": 3}


def test_doctor_tells_ready_from_broken_and_names_odd_files(tmp_path):
    write(numbered_folder(tmp_path / "data") / "class0/deep.png", odd_images()["deep.png"][0])
    env = {"PYTHONPATH": faulty_backend.install(tmp_path)}
    done = loadbench(
        "doctor", tmp_path / "data", "--workers", 1000, "--batch-size", 4096, "--json", env=env
    )
    findings = {each["topic"]: each for each in json.loads(done.stdout)["findings"]}
    assert {
        findings[name]["text"] for name in ("imagefolder", "webdataset", "tfds", "dali", "turbo")
    } == {"ready"}
    assert findings["broken"]["text"].startswith("broken: ImportError")
    assert "deep.png" in findings["odd files"]["text"]
    assert "--shm-size" in findings["/dev/shm"]["fix"]
