"""What the records say about any setting: measured where they can, predicted where they cannot."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any

from loadbench.analysis.stats import Basis, Estimate, Noise, Samples
from loadbench.analysis.supply import Costs, SupplyModel
from loadbench.schema.axes import Compute
from loadbench.schema.record import Record
from loadbench.schema.results import Results
from loadbench.schema.trial import Kind, Pipeline, Setting, Trial

# When every trial is at this share of the ceiling, and within this range of the others, the
# accelerator sets the pace and the host's noise does not show.
STEADY_SHARE, STEADY_RANGE = 0.97, 0.015
# Below this share the emulator holds nothing back, so the trial has measured the supply too.
STARVED_SHARE = 0.9
# Spreads to assume before any trial has been repeated: a shared host, and a GPU's step.
ASSUMED_SPREAD = {False: 0.08, True: 0.015}
# A loader that works on the GPU may take up to this share of it from the model.
MAX_CONTENTION = 0.5

Key = tuple[Any, ...]
"""A quantity ("ceiling", "supply", "rate" or "share"), then what it is of."""


class Evidence:
    def __init__(self, results: Results) -> None:
        self.results, self.plan, self.job = results, results.plan, results.plan.job
        self.final_kind: Kind = "supply" if self.job.loader_only else "train"
        self.basis: Basis = "emulated" if self.job.emulation else "measured"
        self._records: dict[Trial, list[Record]] = defaultdict(list)
        for record in results.records:
            # The other trials of `scale` are read by `scaling`.
            if record.status == "ok" and record.trial == Trial(
                record.trial.kind, record.trial.setting
            ):
                self._records[record.trial].append(record)
        self._samples: dict[Key, list[tuple[int, float]]] = defaultdict(list)
        self._steady: set[Key] = set()
        for trial, records in self._records.items():
            self._collect(trial, records)
        self._noises: dict[Key, Noise] = {}
        self._models: dict[tuple[Pipeline, int], SupplyModel] = {}

    def records(self, setting: Setting, kind: Kind | None = None) -> Sequence[Record]:
        """The setting's successful trials; by default, those that give its throughput."""
        return self._records.get(Trial(kind or self.final_kind, setting), ())

    def measured_settings(self) -> list[Setting]:
        return [trial.setting for trial in self._records if trial.kind == self.final_kind]

    def ceiling(self, compute: Compute) -> Estimate | None:
        if self.job.emulation:
            rate = self.job.emulation.rate(compute)
            return Estimate.around(rate.images_per_s, 0, "emulated") if rate else None
        return self._estimate(("ceiling", compute))

    def costs(self, pipeline: Pipeline) -> Costs | None:
        return self.supply_model(pipeline).costs

    def supply_model(self, pipeline: Pipeline, batch_size: int | None = None) -> SupplyModel:
        key = (pipeline, batch_size or self.plan.computes[0].batch_size)
        if key not in self._models:
            self._models[key] = self._fit(*key)
        return self._models[key]

    def supply(self, setting: Setting) -> Estimate | None:
        own = self.supply_model(setting.pipeline, setting.compute.batch_size).at(setting.workers)
        # The batch size changes supply little, so the first one's serves the others.
        other = own or self.supply_model(setting.pipeline).at(setting.workers)
        return own or (replace(other, basis="predicted", trials=0) if other else None)

    def throughput(self, setting: Setting) -> Estimate | None:
        return self._estimate(("rate", setting), self.basis) or self.predicted(setting)

    def predicted(self, setting: Setting, supply: Estimate | None = None) -> Estimate | None:
        """Throughput from supply and ceiling, measured apart."""
        if self.job.loader_only:
            return supply or self.supply(setting)
        ceiling, share = self.ceiling(setting.compute), self._predicted_share(setting, supply)
        if not ceiling or not share:
            return None
        error = math.exp(ceiling.log_error * share.value)
        value, low, high = (ceiling.value * part for part in (share.value, share.low, share.high))
        return Estimate(value, low / error, high * error, "predicted")

    def share(self, setting: Setting) -> Estimate | None:
        """Throughput as a share of the ceiling."""
        share = self._estimate(("share", setting), self.basis)
        return (
            replace(share, high=min(share.high, 1.0)) if share else self._predicted_share(setting)
        )

    def gain(self, setting: Setting, over: Setting) -> Estimate | None:
        """The ratio of two throughputs; None if their ceilings come from different sources."""
        ours, theirs = self.throughput(setting), self.throughput(over)
        if not ours or not theirs or not self.comparable(setting.compute, over.compute):
            return None
        if setting == over:
            return replace(ours, value=1.0, low=1.0, high=1.0)
        a, b = ("rate", setting), ("rate", over)
        if a in self._samples and b in self._samples:
            paired = self._noise(a).paired(
                self._samples[a], self._noise(b), self._samples[b], self.basis
            )
            if paired:
                return paired
        return ours.over(theirs)

    def comparable(self, one: Compute, other: Compute) -> bool:
        emulation = self.job.emulation
        rates = [emulation.rate(each) for each in (one, other)] if emulation else []
        return len({rate and rate.source for rate in rates}) <= 1

    def spread(self) -> float | None:
        """The standard deviation between identical trials that the host's speed decides."""
        return self._pool("rate", steady=False).deviation

    def busy_share(self, record: Record) -> tuple[float, float]:
        """The share of a trial in which the model ran, and its speed then against the ceiling."""
        measurement = record.measurement
        assert measurement and measurement.steps
        steps = measurement.steps
        busy = max(1 - steps.share("wait", "transfer"), 1e-9)
        if not measurement.ceiling_step_s:
            return busy, 1.0
        speed = min(measurement.ceiling_step_s / (busy * steps.mean_s), 1.0)
        if (
            self.job.device == "cpu"
            and not self.job.emulation
            and measurement.loader_cpu_s_per_image is not None
        ):
            # A CPU's step time is noisy, and a loader cannot take more of it than it uses.
            taken = measurement.loader_cpu_s_per_image * (record.images_per_s or 0)
            speed = max(speed, 1 - taken - (measurement.exchange_s or 0) / (busy * steps.mean_s))
        return busy, speed

    def _collect(self, trial: Trial, records: Sequence[Record]) -> None:
        setting = trial.setting
        rates = [(r.round, rate) for r in records if (rate := r.images_per_s)]
        supply = ("supply", setting.pipeline, setting.compute.batch_size, setting.workers)
        ceiling, on_cpu = (
            ("ceiling", setting.compute),
            self.job.device == "cpu" and not self.job.emulation,
        )
        if not on_cpu:
            self._steady.add(ceiling)
        if trial.kind == "ceiling":
            self._samples[ceiling] += rates
        elif trial.kind == "supply":
            self._samples[supply] += rates
        if trial.kind == self.final_kind:
            self._samples["rate", setting] += rates
        if trial.kind != "train":
            return
        shares = [(r.round, math.prod(self.busy_share(r))) for r in records]
        self._samples["share", setting] += shares
        lowest, highest = (end(share for _, share in shares) for end in (min, max))
        if lowest >= max(STEADY_SHARE, highest - STEADY_RANGE):
            self._steady |= (
                {("share", setting)} if on_cpu else {("share", setting), ("rate", setting)}
            )
        if (
            self.job.emulation
            and fmean(self.busy_share(r)[0] for r in records) < STARVED_SHARE
            and not self.results.members
        ):
            self._samples[supply] += rates
        for record in records:
            if record.measurement and (step_s := record.measurement.ceiling_step_s):
                self._samples[ceiling].append((record.round, setting.compute.batch_size / step_s))

    def _estimate(self, key: Key, basis: Basis = "measured") -> Estimate | None:
        samples = self._samples.get(key)
        return self._noise(key).estimate(samples, basis) if samples else None

    def _noise(self, key: Key) -> Noise:
        return self._pool(key[0], key in self._steady)

    def _pool(self, name: str, steady: bool) -> Noise:
        if (name, steady) not in self._noises:
            groups: list[Samples] = [
                samples
                for key, samples in self._samples.items()
                if key[0] == name and (key in self._steady) == steady
            ]
            if name == "supply" and not self.job.emulation and not self.job.loader_only:
                # Starved training shows the same noise, and is repeated more.
                rates = (k for k in self._samples if k[0] == "rate")
                groups += [self._samples[k] for k in rates if k not in self._steady]
            self._noises[name, steady] = Noise(groups, ASSUMED_SPREAD[steady])
        return self._noises[name, steady]

    def _fit(self, pipeline: Pipeline, batch_size: int) -> SupplyModel:
        own = [
            (t, r)
            for t, records in self._records.items()
            if t.setting.pipeline == pipeline
            for r in records
        ]
        counts = {trial.setting.workers for trial, _ in own}
        found = {w: self._estimate(("supply", pipeline, batch_size, w)) for w in counts}
        usages = [
            (trial.setting.workers, record.measurement.usage)
            for trial, record in own
            if record.measurement and record.measurement.usage
            # A loader that is filling its queue works on more images than it hands over.
            if trial.kind == "supply"
            or (self.job.emulation and self.busy_share(record)[0] < STARVED_SHARE)
        ]
        measured = {workers: estimate for workers, estimate in found.items() if estimate}
        model = SupplyModel(measured, Costs.fit(usages), self.results.machine.cores)
        storage, data = self.results.storage, self.results.data
        if (
            self.job.cache != "warm"
            and storage
            and storage.uncached
            and not data.convert_s_per_image
        ):
            rate = (
                storage.random_bytes_per_s
                if pipeline.format == "folder"
                else storage.sequential_bytes_per_s
            )
            # The probe had a fixed number of readers; more workers than that may get more.
            rate *= max(max(self.plan.workers) / storage.readers, 1)
            model = replace(model, storage_images_per_s=rate / data.bytes_per_image)
        return model

    def _predicted_share(self, setting: Setting, supply: Estimate | None = None) -> Estimate | None:
        ceiling, supply = self.ceiling(setting.compute), supply or self.supply(setting)
        if not ceiling or not supply:
            return None
        ratio, costs = supply.over(ceiling), self.costs(setting.pipeline)
        blocking = taken = 0.0  # In steps: host work that loading cannot overlap, and lost cores.
        if not self.job.emulation and setting.workers == 0:
            blocking = self._launch_share(setting.compute)
        elif not self.job.emulation and self.job.device == "cpu" and costs:
            taken = costs.cpu_s_per_image * ceiling.value / self.results.machine.cores
        value, low, high = (
            min(1 / (1 + taken), 1 / (1 / each + blocking))
            for each in (ratio.value, ratio.low, ratio.high)
        )
        if self.plan.candidate(setting.pipeline).shares_device:
            low *= 1 - MAX_CONTENTION
        return Estimate(value, low, high, "predicted")

    def _launch_share(self, compute: Compute) -> float:
        """The share of a step for which the host is busy. Off CUDA, all of it."""
        for trial, records in self._records.items():
            steps = records[0].measurement and records[0].measurement.steps
            if (
                trial.setting.compute == compute
                and trial.kind == "ceiling"
                and steps
                and steps.launch_s
            ):
                return min(steps.launch_s / steps.mean_s, 1.0)
        return 1.0
