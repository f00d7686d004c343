"""The trials of `loadbench scale`, which finds what training on many ranks costs.

One setting trains on one rank, on one node and on all nodes, and the network is timed alone. If
exchanging gradients holds up the step, the usual remedies for that are tried too.
"""

from collections.abc import Callable, Iterable
from dataclasses import replace

from loadbench.schema.results import Results
from loadbench.schema.trial import Exchange, Trial
from loadbench.search.search import RunTrial, Search

# Below this share of a step, communication leaves a remedy nothing to win.
WORTH_A_REMEDY = 0.03
# Far enough to each side of DDP's 25 MB for an effect to show.
BUCKET_SIZES_MB = (5, 100)
# Exchanging once in this many steps saves most of what can be saved.
ACCUMULATED_STEPS = 4


class ScaleSearch(Search):
    """Runs the trials of `loadbench scale`.

    Args:
        try_remedies: Whether to try ways of exchanging less, where the exchange is slow.
            The other arguments are those of `Search`.
    """

    def __init__(
        self,
        results: Results,
        run: RunTrial,
        elapsed_s: Callable[[], float],
        *,
        try_remedies: bool = True,
    ) -> None:
        super().__init__(results, run, elapsed_s)
        self._try_remedies = try_remedies
        self._setting = next(self.plan.grid())

    def _run_trials(self) -> None:
        trials = self._scaling_trials()
        for round_number in range(1, self.plan.repeats + 1):
            self._run_unless_failed(self._shuffled(trials, round_number), round_number)
            if round_number == 1 and self._try_remedies and self._exchange_is_slow():
                remedies = self._remedy_trials()
                self._run_unless_failed(remedies, round_number)
                trials += remedies

    def _run_unless_failed(self, trials: Iterable[Trial], round_number: int) -> None:
        for trial in trials:
            if not self._has_failed(trial):
                self._measure(trial, round_number, required=True)

    def _scaling_trials(self) -> list[Trial]:
        group_sizes: list[int | None] = [None]  # All ranks.
        local_ranks = self.results.local_ranks
        if 1 < local_ranks < len(self.results.members):
            group_sizes.insert(0, local_ranks)
        trials = [Trial("train", self._setting, ranks=1)]
        trials += [Trial("train", self._setting, ranks) for ranks in group_sizes]
        trials += [Trial("all-reduce", self._setting, ranks) for ranks in group_sizes]
        return trials

    def _exchange_is_slow(self) -> bool:
        for record in self.evidence.records(self._setting):
            measurement = record.measurement
            if not measurement or not measurement.steps or not measurement.exchange_s:
                continue
            if measurement.exchange_s > WORTH_A_REMEDY * measurement.steps.mean_s:
                return True
        return False

    def _remedy_trials(self) -> list[Trial]:
        exchanges = [Exchange(bucket_mb=size_mb) for size_mb in BUCKET_SIZES_MB]
        exchanges.append(Exchange(compression="fp16"))
        if self.plan.job.device == "cuda":  # torch has the bf16 hook for NCCL alone.
            exchanges.append(Exchange(compression="bf16"))
        exchanges.append(Exchange(accumulate=ACCUMULATED_STEPS))
        trials = [Trial("train", self._setting, exchange=exchange) for exchange in exchanges]

        compute = self._setting.compute
        doubled_batch = replace(compute, batch_size=2 * compute.batch_size)
        trials.append(Trial("train", self._setting.but(compute=doubled_batch)))
        return trials
