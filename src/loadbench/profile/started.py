"""Run loadbench in the ranks that a script starts itself.

There are two ways to start them. Lightning runs the script's own command again for each further
rank. `torch.multiprocessing.spawn` runs a function in every rank, while the script waits.
"""

import os
import pickle
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import TYPE_CHECKING, Any

from loadbench.profile.endings import End
from loadbench.profile.measured import Ending
from loadbench.profile.patching import Patches
from loadbench.profile.peers import STARTED_RANK
from loadbench.profile.session import ScriptEnded
from loadbench.util.files import replacing

if TYPE_CHECKING:
    from loadbench.schema.results import Results

# The time that ranks have to end, in which rank 0 may yet time the stages of loading.
ENDING_LIMIT_S = 30.0
_SPAWN = "torch.multiprocessing.spawn"


@dataclass(frozen=True)
class Outcome:
    """What came of profiling one process. Only rank 0 has results or a problem."""

    end: End
    results: "Results | None" = None
    problem: str | None = None
    """Why there are no results."""
    saw_a_loader: bool = False

    @property
    def worth(self) -> tuple[bool, ...]:
        """Of several processes, the one with the greatest has the most to tell."""
        trained = bool(self.results and self.results.loop and self.results.loop.saw_backward)
        return (trained, self.results is not None, self.saw_a_loader)

    def ended_by(self, end: End) -> "Outcome":
        """Take the whole script's ending. A rank that `spawn` stops cannot tell why it does."""
        results = self.results
        if results and results.loop:
            loop = results.loop.model_copy(update={"ending": end.ending.name.lower()})
            results = results.model_copy(update={"loop": loop})
        return replace(self, end=end, results=results)


Post = Callable[[Outcome], None]
RunRank = Callable[[Callable[[], object], int, Post], None]
"""Profiles a call as the rank with that number, and posts the outcome. It can be pickled."""


class StartedRanks:
    """The ranks that this process has started."""

    def __init__(self, options: Sequence[str], run_rank: RunRank) -> None:
        """`options` are those of `loadbench profile` that each rank needs."""
        self._options = options
        self._run_rank = run_rank
        self._pid = os.getpid()
        self._commands: list[subprocess.Popen[Any]] = []
        self._spawned: list[BaseProcess] = []
        self._mailbox: tempfile.TemporaryDirectory[str] | None = None
        self._spawns = 0
        self.has_answer = False

    @property
    def are_spawned(self) -> bool:
        return any(process.is_alive() for process in self._spawned)

    @contextmanager
    def following(self) -> Iterator[None]:
        """Put loadbench into the ranks that are started in the block."""
        with Patches() as patches:
            self._patch_popen(patches)
            patches.once_imported("torch", lambda: self._patch_spawn(patches))
            yield

    def finish(self, ending: Ending) -> list[Outcome]:
        """See the ranks to their end, and return the outcomes of those that were spawned."""
        if ending is not Ending.FINISHED:  # Or the script may mean them to outlive it.
            self._end(ending)
        outcomes = self._outcomes()
        if self._mailbox is not None:
            self._mailbox.cleanup()
        return outcomes

    def _end(self, ending: Ending) -> None:
        deadline = time.monotonic() + ENDING_LIMIT_S
        if ending is not Ending.ANSWERED:
            for process in self._spawned:
                process.terminate()  # It answers with what it has.
        for process in self._spawned:
            process.join(max(deadline - time.monotonic(), 0))
        if ending is Ending.ANSWERED:
            # Lightning kills the whole job if it sees one of these end by a signal.
            for command in self._commands:
                with suppress(subprocess.TimeoutExpired):
                    command.wait(max(deadline - time.monotonic(), 0))

    def _outcomes(self) -> list[Outcome]:
        if self._mailbox is None:
            return []
        letters = sorted(Path(self._mailbox.name).glob("*.pickle"))
        return [pickle.loads(letter.read_bytes()) for letter in letters]

    def _patch_popen(self, patches: Patches) -> None:
        def start(process: Any, args: Any, *rest: Any, **options: Any) -> None:
            environment = options.get("env") or {}
            rank = environment.get("LOCAL_RANK", "0")
            if rank == "0" or os.getpid() != self._pid or not _runs_this_script(args):
                stock_start(process, args, *rest, **options)
                return
            options["env"] = {**environment, STARTED_RANK: rank}
            profile = [sys.executable, "-m", "loadbench", "profile", *self._options]
            stock_start(process, [*profile, *args[1:]], *rest, **options)
            self._commands.append(process)

        stock_start = patches.replace(subprocess.Popen, "__init__", start)

    def _patch_spawn(self, patches: Patches) -> None:
        def start(fn: Any, *args: Any, **kwargs: Any) -> Any:
            if os.getpid() == self._pid:
                fn = _Rank(fn, self._run_rank, self._next_address())
            return stock_start(fn, *args, **kwargs)

        def make_context(context: Any, *args: Any, **kwargs: Any) -> None:
            stock_make_context(context, *args, **kwargs)
            self._spawned += context.processes

        def join(context: Any, *args: Any, **kwargs: Any) -> bool:
            try:
                return bool(stock_join(context, *args, **kwargs))
            finally:
                self._end_script_if_answered()

        spawn = sys.modules[_SPAWN]
        stock_start = patches.replace(spawn, "start_processes", start)
        patches.replace(sys.modules["torch.multiprocessing"], "start_processes", start)
        stock_make_context = patches.replace(spawn.ProcessContext, "__init__", make_context)
        stock_join = patches.replace(spawn.ProcessContext, "join", join)

    def _next_address(self) -> Path:
        """Name the files for one spawn's outcomes, so that they sort by time."""
        if self._mailbox is None:
            self._mailbox = tempfile.TemporaryDirectory(prefix="loadbench-")
        self._spawns += 1
        return Path(self._mailbox.name) / f"{self._spawns:06}"

    def _end_script_if_answered(self) -> None:
        if os.getpid() != self._pid:
            return
        answered = [each for each in self._outcomes() if each.end.ending is Ending.ANSWERED]
        is_rank_0_done = any(each.results or each.problem for each in answered)
        if is_rank_0_done or (answered and not self.are_spawned):
            self.has_answer = True
            raise ScriptEnded


@dataclass(frozen=True)
class _Rank:
    """Stands in for the function that `spawn` runs in each process."""

    function: Callable[..., object]
    run_rank: RunRank
    address: Path

    def __call__(self, index: int, *args: object) -> None:
        def post(outcome: Outcome) -> None:
            path = Path(f"{self.address}-{index}.pickle")
            # The folder is gone if the script ended without waiting for its ranks.
            with suppress(FileNotFoundError), replacing(path, durable=False) as letter:
                pickle.dump(outcome, letter)

        self.run_rank(partial(self.function, index, *args), index, post)


def _runs_this_script(args: Any) -> bool:
    if not isinstance(args, list | tuple) or len(args) < 2 or args[0] != sys.executable:
        return False
    main = sys.modules["__main__"]
    if main.__spec__ is not None:
        return list(args[1:3]) == ["-m", main.__spec__.name]
    return bool(os.path.abspath(args[1]) == main.__file__)
