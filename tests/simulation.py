"""A scripted machine: it answers trials from known true rates, and keeps its own clock."""

import math
import random
from dataclasses import dataclass, field

from loadbench.schema.axes import Compute
from loadbench.schema.data import DataInfo
from loadbench.schema.machine import Machine
from loadbench.schema.plan import Candidate, Emulation, Job, Plan, Rate
from loadbench.schema.record import Failure, Measurement, Record, Steps, Usage
from loadbench.schema.results import Results
from loadbench.schema.trial import Pipeline, Setting
from loadbench.search.search import Search

FP32, AMP, FAST = Compute(), Compute(amp="fp16"), Compute(amp="fp16", channels_last=True)
STOCK = Pipeline(backend="imagefolder", normalize="workers")
UINT8 = Pipeline(backend="imagefolder")
TFDS = Pipeline(backend="tfds", format="tfds")
DALI = Pipeline(backend="dali")
LABELS = {STOCK: "imagefolder (stock)", UINT8: "imagefolder uint8", TFDS: "tfds", DALI: "dali"}
TRIAL_S = 3.0


@dataclass
class World:
    cpu_ms: dict = field(default_factory=lambda: {STOCK: 4.0, UINT8: 3.0, TFDS: 2.0})
    ceilings: dict = field(default_factory=lambda: {FP32: 400.0, AMP: 900.0, FAST: 1400.0})
    cores: int = 8
    emulated: bool = True
    loader_only: bool = False
    noise: float = 0.0
    seed: int = 0
    idle_ms: float = 0.0
    """Time in which a worker waits for storage, for each image."""
    serial: float = math.inf
    contention: dict = field(default_factory=dict)
    unpinned_copy: float = 0.0
    sources: dict = field(default_factory=dict)
    caveats: dict = field(default_factory=dict)
    fails: object = staticmethod(lambda trial: None)
    elapsed_s: float = 0.0

    def __post_init__(self):
        self._rng = random.Random(self.seed)

    def supply(self, setting):
        cost, workers = self.cpu_ms[setting.pipeline], max(setting.workers, 1)
        return min(1000 * workers / (cost + self.idle_ms), 1000 * self.cores / cost, self.serial)

    def throughput(self, setting):
        return setting.compute.batch_size / sum(
            self._phases(setting, self.supply(setting)).values()
        )

    def knee(self, pipeline, compute, counts):
        settings = (Setting(pipeline=pipeline, workers=w, compute=compute) for w in counts)
        return next(
            (s.workers for s in settings if self.supply(s) >= 0.95 * self.ceilings[compute]), None
        )

    def _phases(self, setting, supply):
        size = setting.compute.batch_size
        step = (
            size / self.ceilings[setting.compute] / (1 - self.contention.get(setting.pipeline, 0))
        )
        copy = 0 if setting.pin_memory else self.unpinned_copy * step
        return {"wait": max(size / supply - step - copy, 0), "transfer": copy, "forward": step}

    def run(self, trial, number):
        self.elapsed_s += TRIAL_S
        setting, common = trial.setting, {"trial": trial, "round": number, "wall_s": TRIAL_S}
        if status := self.fails(trial):
            return Record(
                status=status, failure=Failure(cause="scripted", remedy="None."), **common
            )
        if trial.kind == "stages":
            stages = {"read": 1e-4, "decode": self.cpu_ms[setting.pipeline] / 1000 - 1e-4}
            return Record(status="ok", measurement=Measurement(stage_cpu_s=stages), **common)
        size, luck = setting.compute.batch_size, math.exp(self._rng.gauss(0, self.noise))
        alone_s, supply = size / self.ceilings[setting.compute], self.supply(setting) * luck
        phases = {"ceiling": {"forward": alone_s}, "supply": {"wait": size / supply}}.get(
            trial.kind, self._phases(setting, supply)
        )
        seconds = sum(phases.values())
        usage = Usage(
            seconds=seconds,
            images=size,
            cpu_s=size * self.cpu_ms[setting.pipeline] / 1000 / luck,
            main_thread_cpu_s=size / self.serial,
            read_bytes=size * 100_000 if self.idle_ms else 0,
        )
        measurement = Measurement(
            steps=Steps(
                durations_s=[seconds],
                phases_s={k: [v] for k, v in phases.items()},
                launch_s=alone_s / 4,
            ),
            usage=None if trial.kind == "ceiling" else usage,
            ceiling_step_s=alone_s if trial.kind == "train" and not self.emulated else None,
        )
        return Record(status="ok", measurement=measurement, **common)

    def results(self, workers=None, **plan):
        rates = [
            Rate(compute=c, images_per_s=r, source=self.sources.get(c, "one"))
            for c, r in self.ceilings.items()
        ]
        emulation = (
            Emulation(name="GPU", rates=rates) if self.emulated and not self.loader_only else None
        )
        real = not self.emulated
        stock = Setting(
            pipeline=STOCK,
            workers=min(4, self.cores),
            pin_memory=real,
            compute=next(iter(self.ceilings)),
        )
        candidates = [
            Candidate(
                pipeline=pipeline,
                label=LABELS.get(pipeline, pipeline.backend),
                min_workers=int(pipeline.backend != "imagefolder"),
                shares_device=pipeline in self.contention,
                caveat=self.caveats.get(pipeline),
                readers_knob="readers" if "readers" in dict(pipeline.options) else None,
            )
            for pipeline in self.cpu_ms
        ]
        defaults = {
            "job": Job(
                device="cuda" if real else "cpu", emulation=emulation, loader_only=self.loader_only
            ),
            "candidates": candidates,
            "workers": workers or [*range(self.cores + 1), 2 * self.cores],
            "pin_memory": [True, False] if real else [False],
            "computes": list(self.ceilings),
            "stock": stock if STOCK in self.cpu_ms else None,
            "max_repeats": 8,
        }
        data = DataInfo(
            paths=["/data"],
            sources={"folder": "/data/train"},
            classes=10,
            samples=100_000,
            size_bytes=10**10,
            measured_samples=4000,
            measured_bytes=4 * 10**8,
            location="/scratch",
            fingerprint="f",
            convert_s_per_image=1e-3,
        )
        machine = Machine(cpus=self.cores, cores=self.cores, memory_bytes=10**11)
        return Results(
            loadbench_version="0",
            created="",
            machine=machine,
            data=data,
            plan=Plan(**defaults | plan),
        )

    def sweep(self, start=None, **plan):
        return Search(start or self.results(**plan), self.run, lambda: self.elapsed_s).finish()


HOSTILE = """=1+1 <script>alert(1)</script><img src=x> $(id) `a` | [b](c) *d* $e$ 'f' "g" @h"""


def hostile():
    """Results whose path, label and note are markup, a formula and a command all at once."""
    results = World(cores=2, noise=0.03).sweep()
    data = {
        "paths": (f"/{HOSTILE}",),
        "notes": (HOSTILE,),
        "sources": {"folder": f"/{HOSTILE}/train"},
    }
    candidates = [
        c.model_copy(update={"label": HOSTILE}) if c.pipeline == TFDS else c
        for c in results.plan.candidates
    ]
    return results.model_copy(
        update={
            "data": results.data.model_copy(update=data),
            "plan": results.plan.model_copy(update={"candidates": tuple(candidates)}),
            "config": {"data": [f"/{HOSTILE}"]},
        }
    )
