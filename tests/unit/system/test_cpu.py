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
