"""The limits and counters of this process's control groups, v1, v2 or both."""

from collections.abc import Iterator
from pathlib import Path, PurePosixPath

# cgroup v1 spells "no limit" as a number near 2**63.
_UNLIMITED = 2**60


class Cgroups:
    def __init__(self, root: Path = Path("/")) -> None:
        self._folders: dict[str, list[Path]] = {}
        rows = [line.split(":", 2) for line in _read(root / "proc/self/cgroup").splitlines()]
        groups = {name: row[2] for row in rows for name in row[1].split(",")}
        for line in _read(root / "proc/self/mountinfo").splitlines():
            mount, _, details = (part.split() for part in line.partition(" - "))
            kind = details[0] if details else ""
            names = (
                {"cgroup2": [""], "cgroup": details[-1].split(",")}.get(kind, []) if kind else []
            )
            for name in groups.keys() & names:
                group, top = PurePosixPath(groups[name]), root / mount[4].lstrip("/")
                # Inside a container the mount may start at the group itself.
                inside = group.is_relative_to(mount[3]) and ".." not in group.parts
                below = group.relative_to(mount[3]) if inside else PurePosixPath()
                self._folders[name] = [top / level for level in (below, *below.parents)]

    def cpu_quota(self) -> float | None:
        """The cores' worth of time allowed by the tightest of the group and its ancestors."""
        return min((quota for quota, _ in self._quotas()), default=None)

    def throttled_s(self) -> float | None:
        """The time for which the tightest quota has held the group back so far."""
        if not (quotas := list(self._quotas())):
            return None
        stat = _counters(min(quotas)[1] / "cpu.stat")
        return stat.get("throttled_usec", 0) / 1e6 + stat.get("throttled_time", 0) / 1e9

    def memory_limit_bytes(self) -> int | None:
        texts = (
            _read(folder / name).strip()
            for folder in self._levels("memory")
            for name in ("memory.max", "memory.limit_in_bytes")
        )
        limits = (int(text) for text in texts if text.isdecimal())
        return min((limit for limit in limits if limit < _UNLIMITED), default=None)

    def oom_kills(self) -> int:
        return sum(
            _counters(folder / name).get("oom_kill", 0)
            for folder in self._levels("memory")[:1]
            for name in ("memory.events", "memory.oom_control")
        )

    def _levels(self, controller: str) -> list[Path]:
        return self._folders.get(controller) or self._folders.get("", [])

    def _quotas(self) -> Iterator[tuple[float, Path]]:
        for folder in self._levels("cpu"):
            v1 = f"{_read(folder / 'cpu.cfs_quota_us')} {_read(folder / 'cpu.cfs_period_us')}"
            words = (_read(folder / "cpu.max") or v1).split()
            if len(words) == 2 and words[0].isdecimal():
                yield int(words[0]) / int(words[1]), folder


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""


def _counters(path: Path) -> dict[str, int]:
    rows = (line.split() for line in _read(path).splitlines())
    return {row[0]: int(row[1]) for row in rows if len(row) == 2 and row[1].isdecimal()}
