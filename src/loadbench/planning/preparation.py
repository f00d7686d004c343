"""Get the backends and the data ready: what `sweep`, `run` and `verify` all start with."""

from functools import partial
from pathlib import Path

from loadbench.backend import registry
from loadbench.data.source import Notify
from loadbench.data.webdataset import Fields
from loadbench.measure.runner import Runner
from loadbench.planning.factory import FactoryOrigin
from loadbench.planning.pipelines import Choices, first_reader, flags, label
from loadbench.planning.workload import Origin, Workload
from loadbench.schema.machine import Finding
from loadbench.schema.plan import Cache, Candidate
from loadbench.schema.trial import Pipeline
from loadbench.settings.config import Config
from loadbench.system.host import memory_bytes
from loadbench.util.errors import LoadbenchError, UsageError


class Preparation:
    """Making one finds the quick errors, and starts the backends' imports in the background."""

    def __init__(
        self, config: Config, sweep: bool, runner: Runner, status: Notify, timing: bool = True
    ) -> None:
        self.config, self._runner = config, runner
        self.findings: list[Finding] = []
        for name in config.get("backend", ()):
            registry.get(name)
        self.origin: Origin | FactoryOrigin
        if "factory" in config:
            status("Examining your pipeline")
            self.origin = self._from_factory(sweep)
        else:
            fields = Fields(config.get("image_key"), config.get("label_key"))
            self.origin = Origin(config.get("data", ()), fields, status, config.get("split"))
        config, origin = self.config, self.origin
        remote = isinstance(origin, Origin) and origin.remote
        if remote and "cache" in config:
            raise UsageError("every trial fetches data at a URL anew. Leave out --cache.")
        open_question = timing and not remote and "cache" not in config
        too_big = open_question and origin.size_bytes() > memory_bytes()
        self.cache: Cache = (
            "remote" if remote else "cold" if too_big else config.get("cache", "warm")
        )
        self.choices = Choices(
            config, sweep, origin.formats, origin.own_formats, self.cache, timing
        )
        if too_big:
            self.choices.notes.append("The dataset is larger than RAM, so trials read it cold.")
        self._require_some()
        status("Loading the libraries")
        for pipeline in self.choices.pipelines:
            runner.start(pipeline)

    def load_data(self, samples: int) -> Workload:
        """Drop the backends that are broken or cannot read the data; prepare it for the rest."""
        config, choices = self.config, self.choices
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

    def _from_factory(self, sweep: bool) -> FactoryOrigin:
        """Its DataLoader's settings become a sweep's baseline, and the defaults."""
        config = self.config
        for key in ("data", "backend", "augment", "normalize", "cache"):
            if key in config:
                flag = "DATA" if key == "data" else f"--{key}"
                raise UsageError(f"--factory brings its own data and transforms. Leave out {flag}.")
        name, reference = first_reader({"factory"}), config["factory"]
        host = Pipeline(backend=name, options=tuple(registry.resolve_options(name, {}).items()))
        found = self._runner.ask(host, partial(registry.get(name).examine, reference))
        own = found["settings"]
        if (
            found["fixed_batch_size"]
            and config.get("batch_size", own["batch_size"]) != own["batch_size"]
        ):
            raise UsageError("this pipeline makes its own batches. Leave out --batch-size.")
        data = found["data"]
        if data.image_size and config.get("image_size", data.image_size) != data.image_size:
            raise UsageError(
                f"this pipeline makes images of {data.image_size} pixels. Leave out --image-size."
            )
        knobs = own["set"] | config.get("set", {})
        self.config = ({"current": own} if sweep else own) | config | {"set": knobs}
        self.findings = [
            Finding(topic="your pipeline", text=text, fix=fix)
            for text, fix in found["mistakes"].items()
        ]
        return FactoryOrigin(data)

    def _require_some(self) -> None:
        if not self.choices.asked_for():
            raise LoadbenchError(f"no backend can run. {' '.join(self.choices.notes)}")
