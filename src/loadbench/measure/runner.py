"""Run trials, each alone in a fresh process, and record what became of them."""

import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, TypeVar, cast

from loadbench.backend import registry
from loadbench.data.splits import Split
from loadbench.measure import faults
from loadbench.measure.server import Server
from loadbench.measure.supervise import Outcome
from loadbench.measure.team import Place
from loadbench.measure.trial import measure, request_for
from loadbench.schema.data import Format
from loadbench.schema.plan import Job
from loadbench.schema.record import Record
from loadbench.schema.trial import Pipeline, Trial
from loadbench.system import processes
from loadbench.system.cpu import local_ranks
from loadbench.system.gpu import Devices, find_devices
from loadbench.util.errors import LoadbenchError, UsageError, UserCodeError

# A first import of torch or TensorFlow from a network drive can take minutes.
IMPORT_TIMEOUT_S = 600
COMPILE_TIMEOUT_S = 1800

Answer = TypeVar("Answer")


class Runner:
    """Owns a fork server for each backend and environment. Close it when done."""

    def __init__(self) -> None:
        self._servers: dict[object, Server] = {}

    def start(self, pipeline: Pipeline) -> Server:
        """Begin the pipeline's imports, which go on in the background."""
        environment = registry.get(pipeline.backend).environment(dict(pipeline.options))
        key = (pipeline.backend, *sorted(environment.items()))
        if key not in self._servers or not self._servers[key].alive:
            self._servers[key] = Server(pipeline.backend, environment)
        return self._servers[key]

    def breakage(self, backend: str, host: Pipeline) -> str | None:
        """Why a backend's libraries do not load in `host`'s server, though they are installed."""
        outcome = self._call(host, partial(_load, backend), IMPORT_TIMEOUT_S)
        return None if outcome.ok else faults.diagnose(outcome, IMPORT_TIMEOUT_S)[1].cause

    def ask(self, pipeline: Pipeline, function: Callable[[], Answer]) -> Answer:
        """Call what needs torch or the user's own code, neither of which this process loads."""
        outcome = self._call(pipeline, function, IMPORT_TIMEOUT_S)
        if outcome.ok:
            return cast(Answer, outcome.value)
        kind, _, message = (outcome.error or "").partition(": ")
        if kind in ("UsageError", "LoadbenchError"):
            raise (UsageError if kind == "UsageError" else LoadbenchError)(message)
        cause = faults.diagnose(outcome, IMPORT_TIMEOUT_S)[1].cause
        raise UserCodeError(
            f"{cause}. Mend the code or the library that failed.", outcome.log.rstrip()
        )

    def survey(self, pipeline: Pipeline, model: str | None = None) -> Devices:
        """The devices that torch finds here. It also checks that the model exists."""
        return self.ask(pipeline, partial(_survey, model))

    def refusal(
        self, job: Job, splits: Mapping[Format, Split], trial: Trial, round: int
    ) -> Record | None:
        """The record of a trial whose batches would not fit in /dev/shm."""
        pipeline = trial.setting.pipeline
        if trial.kind not in ("supply", "train") or not (shared := processes.shared_memory()):
            return None
        request = request_for(trial.setting, job, splits[pipeline.format])
        needed = registry.get(pipeline.backend).shared_memory_bytes(request) * min(
            local_ranks(), trial.ranks or local_ranks()
        )
        if needed <= shared[1]:
            return None
        failure = faults.too_little_shared_memory(needed, shared[1])
        return Record(trial=trial, round=round, wall_s=0, status="skipped", failure=failure)

    def run(
        self,
        job: Job,
        splits: Mapping[Format, Split],
        trial: Trial,
        round: int,
        place: Place | None = None,
    ) -> Record:
        """With a `place`, the ranks have already compared their refusals."""
        if not place and (refused := self.refusal(job, splits, trial, round)):
            return refused
        setting, started = trial.setting, time.perf_counter()
        data = splits[setting.pipeline.format]

        def record(**outcome: Any) -> Record:
            return Record(trial=trial, round=round, wall_s=time.perf_counter() - started, **outcome)

        timeout_s = max(job.timeout_s, COMPILE_TIMEOUT_S if setting.compute.compile else 0)
        call = partial(measure, trial, job, data, place, time_epoch_start=round == 1)
        outcome = self._call(setting.pipeline, call, timeout_s)
        if not outcome.ok:
            status, failure = faults.diagnose(outcome, timeout_s)
            return record(status=status, failure=failure)
        pss_bytes = max(outcome.pss_bytes or 0, outcome.value.pss_bytes or 0) or None
        memory = {"pss_bytes": pss_bytes, "shared_bytes": outcome.shared_bytes}
        return record(status="ok", measurement=outcome.value.model_copy(update=memory))

    def close(self) -> None:
        while self._servers:
            self._servers.popitem()[1].stop()

    def _call(
        self, pipeline: Pipeline, function: Callable[[], object], timeout_s: float
    ) -> Outcome:
        return self.start(pipeline).call(function, timeout_s)


def _load(backend: str) -> None:
    registry.get(backend).load()


def _survey(model: str | None) -> Devices:
    from loadbench.train.models import check_model

    if model:
        check_model(model)
    return find_devices()
