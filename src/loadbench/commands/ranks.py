"""Run each trial on every rank. Rank 0 decides, and the others follow."""

import hashlib
import os
import platform
from collections.abc import Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from loadbench.data.source import Notify
from loadbench.measure.merge import merged
from loadbench.measure.runner import Runner
from loadbench.measure.team import Team
from loadbench.planning.plan import Prepared, prepare
from loadbench.schema.cluster import Member
from loadbench.schema.plan import Job
from loadbench.schema.record import Record
from loadbench.schema.results import Command
from loadbench.schema.trial import Trial
from loadbench.settings.config import Config
from loadbench.util.errors import LoadbenchError

_ORDER = TypeAdapter(tuple[Job, Trial, int])


class Ranks:
    """With no team, it simply prepares and runs here."""

    def __init__(self, team: Team | None, runner: Runner) -> None:
        self._team, self._runner = team, runner

    def prepare(self, config: Config, command: Command, status: Notify) -> Prepared:
        if team := self._team:
            team.exchange({"config": config, "command": command})
        return self._prepare(config, command, status)

    def run(self, job: Job, trial: Trial, number: int) -> Record:
        if team := self._team:
            team.exchange({"trial": _ORDER.dump_python((job, trial, number))})
        return self._run(job, trial, number)

    def follow(self, own: Config) -> None:
        assert self._team
        while order := self._team.exchange()[0]:
            if "config" in order:  # Rank 0's settings hold, but each node may keep its own paths.
                paths = {key: own[key] for key in ("data", "scratch") if key in own}
                self._prepare(order["config"] | paths, order["command"], lambda text: None)
            else:
                self._run(*_ORDER.validate_python(order["trial"]))

    def _prepare(self, config: Config, command: Command, status: Notify) -> Prepared:
        team = self._team
        self._prepared = prepared = prepare(config, command, self._runner, status, team)
        if not team:
            return prepared
        results = prepared.results
        gpus = results.machine.gpu.count if results.machine.gpu else 0
        if results.plan.job.device == "cuda" and team.local_rank >= gpus:
            raise LoadbenchError(
                f"its node has {gpus} GPUs, and more ranks. Start one rank for each GPU."
            )
        member = Member(
            rank=team.rank,
            node=int(os.environ.get("GROUP_RANK", "0")),
            hostname=platform.node(),
            boot_id=_boot_id(),
            visible_gpus=gpus,
        )
        answers = team.exchange(
            [member.model_dump(), results.data.fingerprint, results.data.samples]
        )
        _require_same_data(answers)
        members = tuple(Member(**answer[0]) for answer in answers)
        return Prepared(results.model_copy(update={"members": members}), prepared.workload)

    def _run(self, job: Job, trial: Trial, number: int) -> Record:
        team, splits = self._team, self._prepared.workload.splits
        if not team:
            return self._runner.run(job, splits, trial, number)
        size = 1 if trial.kind == "stages" else trial.ranks or team.size
        place, own = team.place(size), None
        # If one rank cannot start, the others would wait for it in vain.
        skipped = self._runner.refusal(job, splits, trial, number) if team.rank < size else None
        records = team.exchange(skipped and skipped.model_dump())
        if not any(records):
            own = self._runner.run(job, splits, trial, number, place) if team.rank < size else None
            records = team.exchange(own and own.model_dump())
        return merged({rank: Record(**each) for rank, each in enumerate(records) if each})


def follow(team: Team, config: Config) -> None:
    with closing(Runner()) as runner:
        Ranks(team, runner).follow(config)


def _require_same_data(answers: Sequence[Any]) -> None:
    for rank, (_, fingerprint, samples) in enumerate(answers):
        if fingerprint != answers[0][1]:
            raise LoadbenchError(
                f"rank {rank} sees other data than rank 0 ({samples:,} samples against "
                f"{answers[0][2]:,}). Give every node the same files or shards."
            )
    if answers[0][2] < len(answers):
        raise LoadbenchError(
            f"{answers[0][2]} samples are too few for {len(answers)} ranks. Give more data."
        )


def _boot_id() -> str:
    with suppress(OSError):
        return hashlib.sha256(Path("/proc/sys/kernel/random/boot_id").read_bytes()).hexdigest()[:12]
    return ""
