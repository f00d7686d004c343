"""Tell which of a script's loops is its training.

Only counts of steps decide, never times, so that every rank finds the loop at the same step.
"""

import sys
from dataclasses import dataclass
from weakref import WeakKeyDictionary

from loadbench.profile.loop import Loop
from loadbench.profile.timeline import Step

# Fewer steps could be a look at a few batches. These also pay for compiling and tuning kernels.
STEPS_TO_TELL = 4


@dataclass
class _Record:
    passes: int = 0
    steps: int = 0
    steps_with_backward: int = 0
    steps_with_gradients_on: int = 0
    backward_passes_before: int = 0
    """Of the whole script, when this loop last ended a step."""
    last_turn: int = 0


class Signs:
    """What each loop has shown of training."""

    def __init__(self) -> None:
        self.backward_passes = 0
        self.has_optimizer = False
        self._turns = 0
        self._records: WeakKeyDictionary[Loop, _Record] = WeakKeyDictionary()

    def note_pass(self, loop: Loop) -> None:
        self._record(loop).passes += 1

    def note_step(self, loop: Loop, step: Step) -> None:
        record = self._record(loop)
        self._turns += 1
        record.last_turn = self._turns
        record.steps += 1
        # Before a pass's first step, the backward passes may have been another loop's.
        step.ran_backward = self.backward_passes > record.backward_passes_before
        if step.ran_backward and not step.starts_epoch:
            record.steps_with_backward += 1
        record.backward_passes_before = self.backward_passes
        if sys.modules["torch"].is_grad_enabled():
            record.steps_with_gradients_on += 1

    def steps(self, loop: Loop) -> int:
        return self._record(loop).steps

    def training_steps(self, loop: Loop) -> int:
        """Count a loop's steps in which a backward pass ran."""
        return self._record(loop).steps_with_backward

    def trains(self, loop: Loop) -> bool:
        return self.training_steps(loop) >= STEPS_TO_TELL

    def may_train(self, loop: Loop) -> bool:
        """Tell whether a loop could be the main one of a script that has run no backward pass."""
        record = self._record(loop)
        if self.backward_passes or record.steps_with_gradients_on < STEPS_TO_TELL:
            return False
        torch_data = sys.modules["torch"].utils.data
        is_unshuffled = isinstance(loop.loader.sampler, torch_data.SequentialSampler)
        return not (self.has_optimizer and is_unshuffled)

    def run_together(self, loop: Loop, other: Loop) -> bool:
        """Tell whether both loops fed the latest steps, as zipped loaders do."""
        turns_apart = abs(self._record(loop).last_turn - self._record(other).last_turn)
        both_train = self.training_steps(loop) > 0 and self.training_steps(other) > 0
        return both_train and turns_apart <= 2 * STEPS_TO_TELL

    def restarts_in_steps_of(self, loop: Loop, other: Loop) -> bool:
        """Tell whether most of another loop's steps take `next(iter(loader))` from this one."""
        record = self._record(loop)
        return not record.steps and 2 * record.passes > self.steps(other)

    def _record(self, loop: Loop) -> _Record:
        record = self._records.get(loop)
        if record is None:
            record = self._records[loop] = _Record()
        return record
