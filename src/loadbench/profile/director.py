"""Take the training loop through an experiment, and fall back to observing if that goes wrong."""

from collections.abc import Callable
from contextlib import suppress

from loadbench.profile.experiment import Experiment
from loadbench.profile.loop import Loop
from loadbench.profile.measured import Hindrance
from loadbench.profile.peers import OutOfStep, Peers
from loadbench.profile.timeline import Step
from loadbench.profile.windows import Stepping
from loadbench.schema.defaults import PROFILE_BUDGET_S

OnHindrance = Callable[[Hindrance, str | None, bool], None]
"""Is told why the loop is only observed, of any fault, and whether the script now runs on."""


class Director:
    """Directs one loop."""

    def __init__(
        self, loop: Loop, peers: Peers, budget_s: float | None, on_hindrance: OnHindrance
    ) -> None:
        """With no budget, it only observes, to the script's end."""
        self.loop = loop
        self.hindrance: Hindrance | None = None
        self.fault: str | None = None
        self.has_answer = False
        self._peers = peers
        self._budget_s = budget_s
        self._on_hindrance = on_hindrance
        self._course: Stepping[None] | None = None
        self.experiment = self._new_experiment()

    def start(self) -> None:
        try:
            if self.loop.in_background:
                self._observe(Hindrance.THREAD)
            elif self._budget_s is None:
                self.hindrance = Hindrance.ASKED
                self._take(self.experiment.observe_to_the_end())
            elif self.loop.swappable is None:
                self._observe(Hindrance.LOADER)
            else:
                self._take(self.experiment.try_fixes())
        except Exception as error:
            self.fall_back(error)

    def advance(self, step: Step) -> None:
        """Give the experiment the step that has just ended."""
        if self._course is None:
            return
        try:
            self._course.send(step)
        except StopIteration:
            self._course = None
            self.has_answer = True

    def fall_back(self, error: Exception) -> None:
        """Give the script its own loading back, and only observe. A second fault ends that too."""
        self.stop()
        self._peers.leave()
        if self.fault is not None:
            return
        hindrance = Hindrance.RANKS
        if not isinstance(error, OutOfStep):
            hindrance = Hindrance.FAULT
            self.fault = one_line(error)
        self.experiment = self._new_experiment()
        with suppress(Exception):
            self._observe(hindrance)

    def stop(self) -> None:
        """End the experiment, and leave the loop as the script wrote it."""
        with suppress(Exception):
            if self._course is not None:
                self._course.close()
        self._course = None
        swappable = self.loop.swappable
        with suppress(Exception):
            if swappable is not None and swappable.loading != self.loop.as_written:
                swappable.switch(self.loop.as_written)

    def _observe(self, hindrance: Hindrance) -> None:
        self.hindrance = hindrance
        # Ranks must stop at one step, or the rest would hang. Only meetings can settle which.
        cannot_stop = self._peers.world_size > 1 and hindrance is not Hindrance.LOADER
        runs_on = cannot_stop or self._budget_s is None
        if runs_on:
            self._take(self.experiment.observe_to_the_end())
        else:
            self._take(self.experiment.observe())
        self._on_hindrance(hindrance, self.fault, runs_on)

    def _take(self, course: Stepping[None]) -> None:
        self._course = course
        next(course)

    def _new_experiment(self) -> Experiment:
        return Experiment(self.loop, self._peers, self._budget_s or PROFILE_BUDGET_S)


def one_line(error: Exception) -> str:
    return " ".join(f"{type(error).__name__}: {error}".split())
