"""The trials of `loadbench scale`: one rank, one node and all nodes, then the remedies."""

import random
from collections.abc import Callable
from dataclasses import replace

from loadbench.schema.results import Results
from loadbench.schema.trial import Exchange, Trial
from loadbench.search.search import RunTrial, Search

# Below this share of a step, communication leaves a remedy nothing to win.
WORTH_A_REMEDY = 0.03


class ScaleSearch(Search):
    def __init__(
        self,
        results: Results,
        run: RunTrial,
        elapsed_s: Callable[[], float],
        on_record: Callable[[Results], None] = lambda results: None,
        *,
        try_remedies: bool = True,
    ) -> None:
        super().__init__(results, run, elapsed_s, on_record)
        self._try_remedies = try_remedies and not results.config.get("skip_remedies")  # MOVED

    def finish(self) -> Results:
        setting, local = next(self.plan.grid()), self.results.local_ranks
        scopes = [local, None] if 1 < local < len(self.results.members) else [None]
        trials = [Trial("train", setting, ranks) for ranks in (1, *scopes)]
        trials += [Trial("all-reduce", setting, ranks) for ranks in scopes]
        for number in range(1, self.plan.repeats + 1):
            for trial in random.Random(f"{self.plan.job.seed}/{number}").sample(
                trials, len(trials)
            ):
                self._try(trial, number)
            if number == 1 and self._try_remedies and self._is_exposed():
                trials += (remedies := self._remedies())
                for trial in remedies:
                    self._try(trial, number)
        return self.results.model_copy(update={"finished": True})

    def _try(self, trial: Trial, number: int) -> None:
        if not any(record.trial == trial and record.failure for record in self.results.records):
            self._add(self._run(trial, number))

    def _is_exposed(self) -> bool:
        measured = (r.measurement for r in self.evidence.records(next(self.plan.grid())))
        return any(
            m and m.steps and (m.exchange_s or 0) > WORTH_A_REMEDY * m.steps.mean_s
            for m in measured
        )

    def _remedies(self) -> list[Trial]:
        setting, job = next(self.plan.grid()), self.plan.job
        exchanges = [Exchange(bucket_mb=5), Exchange(bucket_mb=100), Exchange(compression="fp16")]
        if job.device == "cuda":  # torch has the bf16 hook for NCCL alone.
            exchanges.append(Exchange(compression="bf16"))
        exchanges.append(Exchange(accumulate=4))
        larger = setting.but(
            compute=replace(setting.compute, batch_size=2 * setting.compute.batch_size)
        )
        return [
            *(Trial("train", setting, exchange=each) for each in exchanges),
            Trial("train", larger),
        ]
