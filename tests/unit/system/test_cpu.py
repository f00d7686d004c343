import pytest

from loadbench.system import cpu


@pytest.mark.parametrize(
    ("quota", "ranks", "budget", "usable"),
    [
        (None, "", 8, 8),
        (2.5, "", 2.5, 2),
        (64.0, "", 8, 8),
        (None, "4", 2, 2),
        (1.0, "4", 0.25, 1),
        (None, "0", 8, 8),
        (None, "many", 8, 8),
    ],
)
def test_cores_are_capped_by_the_quota_and_shared_among_ranks(
    monkeypatch, quota, ranks, budget, usable
):
    monkeypatch.setattr(cpu, "allowed_cpus", lambda: list(range(8)))
    monkeypatch.setattr(cpu.Cgroups, "cpu_quota", lambda self: quota)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", ranks)
    assert cpu.core_budget() == budget
    assert cpu.usable_cores() == usable


def test_hyperthreads_of_one_core_count_once(monkeypatch, tmp_path):
    for number, siblings in enumerate(["0,2", "1,3", "0,2", "1,3"]):
        topology = tmp_path / f"cpu{number}/topology"
        topology.mkdir(parents=True)
        (topology / "thread_siblings_list").write_text(siblings)
    for allowed, cores in [([0, 1, 2, 3], 2), ([0, 1], 2), ([0, 2], 1), ([0, 4], None)]:
        monkeypatch.setattr(cpu, "allowed_cpus", allowed.copy)
        assert cpu.physical_cores(tmp_path) == cores
