"""The ranks' own processes, kept in step through torch.distributed's store.

Trials come and go in processes of their own, and may die. So the ranks agree through the store,
which outlives a trial and shows which rank is missing, and not through a process group.
"""

import json
import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from loadbench.util.errors import LoadbenchError
from loadbench.util.formatting import duration

POLL_S, PULSE_S = 0.02, 1.0
# A rank whose pulse stops for this long is dead. A busy one still has a pulse.
SILENCE_S = 20.0


@dataclass(frozen=True)
class Place:
    """A trial process's seat in its process group."""

    host: str
    port: int
    prefix: str
    rank: int
    size: int
    local_rank: int


def under_torchrun() -> bool:
    # A Kubeflow pod has RANK and WORLD_SIZE before torchrun has started anything.
    return "LOCAL_RANK" in os.environ and int(os.environ.get("WORLD_SIZE", "1")) > 1


class Team:
    def __init__(self, join_s: float) -> None:
        from torch.distributed import PrefixStore, TCPStore

        env = os.environ
        self.rank, self.size, self.local_rank = (
            int(env[k]) for k in ("RANK", "WORLD_SIZE", "LOCAL_RANK")
        )
        self._host, self._port = env["MASTER_ADDR"], int(env["MASTER_PORT"])
        self._prefix = f"loadbench/{env.get('TORCHELASTIC_RESTART_COUNT', '0')}"
        self._join_s, self._turn, self._stop = join_s, 0, threading.Event()
        hosting = self.rank == 0 and env.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
        try:
            store = TCPStore(
                self._host,
                self._port,
                None,
                hosting,
                timedelta(seconds=join_s),
                wait_for_workers=False,
            )
        except RuntimeError:
            raise LoadbenchError(
                f"rank 0 did not answer at {self._host}:{self._port} within {duration(join_s)}. "
                "Check that it started, and that the port is open."
            ) from None
        self._store = PrefixStore(self._prefix, store)
        self._pulse = threading.Thread(target=self._beat, daemon=True)
        self._pulse.start()

    def place(self, size: int) -> Place:
        """This rank's seat in a new group of the first `size` ranks."""
        prefix = f"{self._prefix}/group/{self._turn}"
        return Place(self._host, self._port, prefix, self.rank, size, self.local_rank)

    def exchange(self, value: Any = None) -> list[Any]:
        """Every rank's value. Raises, naming the rank, if one has failed, died or never joined."""
        self._turn += 1
        keys = [f"{self._turn}/{rank}" for rank in range(self.size)]
        pulses = dict.fromkeys(range(self.size), (0, time.monotonic()))
        try:
            self._store.set(keys[self.rank], json.dumps(value))
            pause = POLL_S
            while not self._store.check(keys):
                if self._store.check(["failure"]):
                    raise LoadbenchError(self._store.get("failure").decode())
                if pause >= PULSE_S / 4:
                    self._require_pulses(pulses)
                time.sleep(pause)
                pause = min(1.2 * pause, PULSE_S / 4)  # An idle rank must not disturb a trial.
            return [json.loads(self._store.get(key)) for key in keys]
        except RuntimeError:
            raise LoadbenchError("rank 0's node has gone. See its log for the cause.") from None

    def fail(self, message: str) -> None:
        """Tell the others why this rank is leaving, unless one of them already has."""
        with suppress(RuntimeError):
            self._store.compare_set("failure", "", f"rank {self.rank}: {message}")

    def leave(self) -> None:
        self._stop.set()
        self._pulse.join()
        with suppress(RuntimeError):  # The store may end with rank 0, so it waits for the rest.
            self._store.add("left", 1)
            deadline = time.monotonic() + 2 * PULSE_S
            while (
                self.rank == 0
                and self._store.add("left", 0) < self.size
                and time.monotonic() < deadline
            ):
                time.sleep(POLL_S)

    def _require_pulses(self, pulses: dict[int, tuple[int, float]]) -> None:
        for rank, (count, since) in pulses.items():
            if (now := self._store.add(f"pulse/{rank}", 0)) != count:
                pulses[rank] = (now, time.monotonic())
            elif time.monotonic() - since > (limit := SILENCE_S if count else self._join_s):
                what = "has been silent for" if count else "did not join within"
                raise LoadbenchError(
                    f"rank {rank} {what} {duration(limit)}. See its log for the cause."
                )

    def _beat(self) -> None:
        with suppress(RuntimeError):
            self._store.add(f"pulse/{self.rank}", 1)
            while not self._stop.wait(PULSE_S):
                self._store.add(f"pulse/{self.rank}", 1)


@contextmanager
def joined(join_s: float) -> Iterator[Team | None]:
    """The team under torchrun; otherwise None."""
    if not under_torchrun():
        yield None
        return
    team = Team(join_s)
    try:
        yield team
    except BaseException as error:
        team.fail(str(error) or type(error).__name__)
        raise
    finally:
        team.leave()
