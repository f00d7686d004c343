"""Which pipelines a run tries: each backend with its formats and knobs."""

from collections.abc import Collection, Mapping
from itertools import product
from pathlib import Path

from loadbench.backend import registry
from loadbench.backend.contract import Backend, Knob, Problem, Request
from loadbench.backend.registry import STOCK_BACKEND
from loadbench.data.splits import ImageFiles
from loadbench.schema.axes import Value
from loadbench.schema.data import Format
from loadbench.schema.plan import Cache
from loadbench.schema.trial import Normalize, Pipeline
from loadbench.settings.config import Config
from loadbench.system.cpu import usable_cores
from loadbench.util.errors import LoadbenchError, UsageError, unknown
from loadbench.util.formatting import switch

STOCK_WORKERS = 4

_NEEDS = {
    "folder": "an image folder",
    "webdataset": "tar shards",
    "tfds": "TFRecords",
    "factory": "a --factory",
}


def stock_pipeline() -> Pipeline:
    options = tuple(registry.resolve_options(STOCK_BACKEND, {}).items())
    return Pipeline(backend=STOCK_BACKEND, normalize="workers", options=options)


def stock_workers() -> int:
    return min(STOCK_WORKERS, usable_cores())


def stock_shared_bytes(workers: int, batch_size: int, image_size: int) -> int:
    nothing, options = ImageFiles.pack(Path(), (), ()), dict(stock_pipeline().options)
    request = Request(
        data=nothing,
        batch_size=batch_size,
        image_size=image_size,
        workers=workers,
        uint8=False,
        options=options,
    )
    return registry.get(STOCK_BACKEND).shared_memory_bytes(request)


class Choices:
    """The pipelines still in the run, and a note on each that was dropped."""

    def __init__(
        self,
        config: Config,
        sweep: bool,
        formats: Collection[Format],
        own: Collection[Format],
        cache: Cache = "warm",
        timing: bool = True,
    ) -> None:
        self.notes: list[str] = []
        self._config, self._sweep, self._cache = config, sweep, cache
        self._timing = timing
        usual = [] if sweep else [first_reader(own, cache == "remote")]
        self._named: list[str] = config.get("backend", usual)
        for name in self._named:
            registry.get(name)
        names = self._named or [n for n in registry.names() if self._loads(n)]
        # The stock loader is the baseline of every comparison.
        self.has_stock = sweep and "folder" in formats
        names = list(dict.fromkeys([STOCK_BACKEND, *names] if self.has_stock else names))
        self._knobs = _knob_values(config.get("set", {}), names)
        self.pipelines = [each for name in names for each in self._variants(name, formats, own)]
        self.current = (
            Choices(config["current"], False, formats, own, cache).pipelines[0]
            if "current" in config
            else None
        )
        baselines = [each for each in (self.has_stock and stock_pipeline(), self.current) if each]
        self.reference = [each for each in baselines if each not in self.pipelines]
        self.pipelines = list(dict.fromkeys(baselines + self.pipelines))
        for pipeline in list(self.pipelines):
            if problem := registry.get(pipeline.backend).problem(None, dict(pipeline.options)):
                self.drop(pipeline, problem.reason, problem.fix)

    def drop(self, pipeline: Pipeline, reason: str, fix: str) -> None:
        """Skip a pipeline. That is an error if it leaves out something asked for by name."""
        self.pipelines.remove(pipeline)
        left = [dict(each.options) for each in self.pipelines if each.backend == pipeline.backend]
        lost_knob = any(
            not any(options[knob] == value for options in left)
            for knob, value in pipeline.options
            if value in self._knobs.get(pipeline.backend, {}).get(knob, ())
        )
        name = label(pipeline) if left else pipeline.backend
        named = (
            lost_knob or pipeline == self.current or (not left and pipeline.backend in self._named)
        )
        self._skip(name, reason, fix, named)

    def asked_for(self) -> list[Pipeline]:
        """The pipelines, without a stock one that is there only as the baseline."""
        return [pipeline for pipeline in self.pipelines if pipeline not in self.reference]

    def _skip(self, name: str, reason: str, fix: str, asked_for: bool) -> None:
        if asked_for:
            raise LoadbenchError(f"{name} cannot run: {reason}. {fix}")
        self.notes.append(f"Skipped {name}: {reason}. {fix}")

    def _loads(self, name: str) -> bool:
        try:
            return registry.get(name).reads_data
        except LoadbenchError as error:
            self.notes.append(f"Skipped {name}: {error}")
            return False

    def _variants(
        self, name: str, formats: Collection[Format], own: Collection[Format]
    ) -> list[Pipeline]:
        backend, config = registry.get(name), self._config
        readable = [form for form in backend.formats if form in formats]
        if not readable and name not in self._named and "factory" in (*formats, *backend.formats):
            return []  # The user's own pipeline and loadbench's backends are never swept together.
        if problem := self._obstacle(backend, readable):
            self._skip(name, problem.reason, problem.fix, name in self._named)
            return []
        wanted = [form for form in config.get("data_format", ()) if form in readable]
        if "data_format" in config and not wanted and name in self._named:
            raise UsageError(
                f"{name} cannot read {config['data_format'][0]} here. Choose from: "
                f"{', '.join(readable)}."
            )
        chosen = wanted or ([form for form in readable if form in own] or readable)[:1]
        values = {
            key: self._knobs[name].get(key) or self._tried(knob)
            for key, knob in backend.knobs.items()
        }
        combinations = [tuple(zip(values, each, strict=True)) for each in product(*values.values())]
        usual = ["device" if self._sweep else _usual_normalize(name)]
        variants = [
            Pipeline(backend=name, format=form, normalize=normalize, options=options)
            for form, normalize, options in product(
                chosen, config.get("normalize", usual), combinations
            )
        ]
        if name == STOCK_BACKEND and self._sweep and "normalize" not in config:
            variants.insert(0, Pipeline(backend=name, normalize="workers", options=combinations[0]))
        return variants

    def _obstacle(self, backend: Backend, readable: Collection[Format]) -> Problem | None:
        recipe = self._config.get("augment", "basic")
        if recipe not in backend.recipes and backend.reads_data:
            return Problem(f"it cannot do {recipe}", "Lighter work would not be comparable.")
        if not readable:
            needs = " or ".join(_NEEDS[form] for form in backend.formats)
            return Problem(f"it reads {needs}", "Give the image folder as DATA.")
        if self._cache == "remote" and not backend.streams:
            return Problem("it cannot stream from a URL", "Copy the shards to a local disk for it.")
        return None

    def _tried(self, knob: Knob) -> list[Value]:
        more = {"cold": knob.sweep_cold, "remote": knob.sweep_remote}.get(self._cache, ())
        return [knob.default, *(knob.sweep + more * self._timing if self._sweep else ())]


def flags(pipeline: Pipeline) -> Config:
    """What `run` needs, beside the backend's name, to choose this pipeline."""
    backend, found = registry.get(pipeline.backend), Config()
    if pipeline.format != backend.formats[0] and backend.reads_data:
        found["data_format"] = [pipeline.format]
    if pipeline.normalize != _usual_normalize(pipeline.backend):
        found["normalize"] = [pipeline.normalize]
    knobs = {k: [switch(v)] for k, v in pipeline.options if v != backend.knobs[k].default}
    return found | ({"set": knobs} if knobs else {})


def _usual_normalize(name: str) -> Normalize:
    return "workers" if name == STOCK_BACKEND else "device"


def label(pipeline: Pipeline) -> str:
    """The backend's name, and whatever differs from its defaults."""
    if pipeline == stock_pipeline():
        return f"{STOCK_BACKEND} (stock)"
    backend = registry.get(pipeline.backend)
    parts = [pipeline.backend]
    if pipeline.format != backend.formats[0] and backend.reads_data:
        parts.append(f"on {pipeline.format}")
    if pipeline.normalize == "workers" or pipeline.backend == STOCK_BACKEND:
        parts.append("float32" if pipeline.normalize == "workers" else "uint8")
    for key, value in pipeline.options:
        if value != backend.knobs[key].default:
            parts.append(value if isinstance(value, str) else f"{key}={switch(value)}")
    return " ".join(parts)


def first_reader(own: Collection[Format], remote: bool = False) -> str:
    """The backend for `run` when none is named: stock, or the one made for the data's format."""
    if "folder" in own:
        return STOCK_BACKEND
    able = {n: b for n, b in registry.working().items() if b.reads_data and b.streams >= remote}
    ranks = {
        name: (not set(b.formats) & set(own), b.formats[0] not in own, len(b.formats))
        for name, b in able.items()
    }
    return min(ranks, key=ranks.__getitem__)


def _knob_values(
    given: Mapping[str, list[str]], names: list[str]
) -> dict[str, dict[str, list[Value]]]:
    """Checked values by backend and knob. A bare knob applies to every backend that has it."""
    found: dict[str, dict[str, list[Value]]] = {name: {} for name in names}
    for key, texts in given.items():
        owner, _, knob = key.rpartition(".")
        owners = [owner] if owner else [name for name in names if knob in registry.get(name).knobs]
        if not owners:
            raise unknown(
                "knob", knob, {k: None for name in names for k in registry.get(name).knobs}
            )
        for name in owners:
            values = [registry.resolve_options(name, {knob: text})[knob] for text in texts]
            found.setdefault(name, {})[knob] = list(dict.fromkeys(values))
    return found
