"""Get the backends and the data ready: what `sweep`, `run` and `verify` all start with."""

from pathlib import Path

from loadbench import registry
from loadbench.config import Config
from loadbench.data.source import Notify
from loadbench.data.webdataset import Fields
from loadbench.data.workload import Origin, Workload
from loadbench.errors import LoadbenchError
from loadbench.measure.runner import Runner
from loadbench.schema.plan import Candidate
from loadbench.schema.trial import Pipeline
from loadbench.search.pipelines import Choices, flags, label
from loadbench.system.host import memory_bytes


class Preparation:
    """Making one finds the quick errors, and starts the backends' imports in the background."""

    def __init__(self, config: Config, sweep: bool, runner: Runner, status: Notify) -> None:
        self._config, self._runner = config, runner
        for name in config.get("backend", ()):
            registry.get(name)
        fields = Fields(config.get("image_key"), config.get("label_key"))
        self.origin = origin = Origin(config.get("data", ()), fields, status, config.get("split"))
        too_big = "cache" not in config and origin.size_bytes() > memory_bytes()
        self.cold = too_big or config.get("cache") == "cold"
        self.choices = Choices(config, sweep, origin.formats, origin.own_formats, self.cold)
        if too_big:
            self.choices.notes.append("The dataset is larger than RAM, so trials read it cold.")
        self._require_some()
        status("Loading the libraries")
        for pipeline in self.choices.pipelines:
            runner.start(pipeline)

    def load_data(self, samples: int) -> Workload:
        """Drop the backends that are broken or cannot read the data; prepare it for the rest."""
        config, choices = self._config, self.choices
        causes: dict[object, str | None] = {}
        for pipeline in list(choices.pipelines):
            if (server := self._runner.start(pipeline)) not in causes:
                causes[server] = self._runner.breakage(pipeline.backend, pipeline)
            if cause := causes[server]:
                choices.drop(pipeline, f"it is installed but broken ({cause})", "Reinstall it.")
        self._require_some()
        workload = self.origin.prepare(
            {pipeline.format for pipeline in choices.pipelines},
            limit=config.get("samples", samples),
            seed=config.get("seed", 0),
            scratch=Path(config["scratch"]) if "scratch" in config else None,
        )
        for pipeline in list(choices.pipelines):
            data = workload.splits[pipeline.format]
            if problem := registry.get(pipeline.backend).problem(data, dict(pipeline.options)):
                choices.drop(pipeline, problem.reason, problem.fix)
        self._require_some()
        return workload

    def candidate(self, pipeline: Pipeline, workload: Workload, device: str = "cpu") -> Candidate:
        backend = registry.get(pipeline.backend)
        lossy = pipeline.format in workload.info.lossy_formats and backend.reads_data
        caveats = (backend.caveat(dict(pipeline.options)), "re-encoded shards" if lossy else None)
        return Candidate(
            pipeline=pipeline,
            label=label(pipeline),
            flags=flags(pipeline),
            min_workers=backend.min_workers,
            reads_data=backend.reads_data,
            shares_device=backend.computes_on(device),
            in_timm=backend.in_timm and not flags(pipeline).get("set"),
            reference=pipeline in self.choices.reference,
            caveat=", ".join(filter(None, caveats)) or None,
        )

    def _require_some(self) -> None:
        if not self.choices.asked_for():
            raise LoadbenchError(f"no backend can run. {' '.join(self.choices.notes)}")
