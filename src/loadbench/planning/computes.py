"""What stands behind the loader, and which compute settings mean something on it."""

from dataclasses import dataclass, field, replace
from itertools import product
from pathlib import Path

from loadbench.analysis.evidence import Evidence
from loadbench.schema import results
from loadbench.schema.axes import BATCH_SIZE, CPU_BATCH_SIZE, Compute
from loadbench.schema.plan import Device, Emulation, Rate
from loadbench.settings.config import Config
from loadbench.system.gpu import Devices
from loadbench.train import rates
from loadbench.util.errors import LoadbenchError, UsageError


@dataclass
class Target:
    device: Device
    model: str
    image_size: int
    emulation: Emulation | None = None
    computes: list[Compute] = field(default_factory=list)
    stock: Compute = field(default_factory=Compute)
    pin_memory: list[bool] = field(default_factory=lambda: [False])
    notes: list[str] = field(default_factory=list)

    def adopt(self, image_size: int) -> None:
        """Take the size of the images that the user's own pipeline makes."""
        if not self.emulation or self.emulation.rates[0].source == rates.USER_SOURCE:
            self.image_size = image_size
        elif image_size != self.image_size:
            self.notes.append(
                f"The emulated step is for images of {self.image_size} pixels, and yours have "
                f"{image_size}. Give your own step's rate, as in --emulate 1500."
            )


def check_conflicts(config: Config) -> None:
    if "emulate" in config and config.get("loader_only"):
        raise UsageError("--emulate stands in for the model, and --loader-only has none. Use one.")
    if "emulate" in config and config.get("device", "cpu") != "cpu":
        raise UsageError(f"--emulate stands in for --device {config['device']}. Use one of them.")


def choose_target(config: Config, sweep: bool, devices: Devices) -> Target:
    present = [name for name in ("cuda", "mps", "cpu") if name in devices.amp_types]
    device = config.get("device", "cpu" if "emulate" in config else present[0])
    if device not in present:
        raise LoadbenchError(
            f"--device {device} was asked for, and torch finds no such device. Check the driver "
            "and torch's build, or use --emulate v100 or --device cpu."
        )
    target = Target(device, config.get("model", "resnet50"), config.get("image_size", 224))
    if device == "cuda":
        target.pin_memory = config.get("pin_memory", [True, False] if sweep else [True])
    elif sweep or any(config.get("pin_memory", ())):
        target.notes.append("Dropped pin_memory: it matters only in a copy to a CUDA device.")
    if config.get("loader_only"):
        _keep_first(
            target, config, ("amp", "channels_last", "compile"), "there is no model", ignored=True
        )
        target.computes = [Compute(batch_size=n) for n in config.get("batch_size", [BATCH_SIZE])]
        target.pin_memory = target.pin_memory[:1]
    elif "emulate" in config or (device == "cpu" and "device" not in config):
        _emulate(target, config, sweep)
    else:
        _train(target, config, sweep, devices.amp_types[device])
    if device == "mps":
        target.notes.append(
            "MPS is synchronised after each phase of a step, which costs it some overlap."
        )
    if not target.emulation:
        target.stock = Compute(batch_size=target.computes[0].batch_size)
    return target


def current_compute(given: Config, target: Target) -> Compute:
    compute = replace(
        target.stock, **{key: given[key][0] for key in vars(target.stock) if key in given}
    )
    if not (emulation := target.emulation) or emulation.rate(compute):
        return compute
    for rate in emulation.rates:  # A rate is a level of demand, whatever the AMP type.
        known = rate.compute
        alike = (known.amp == "off", known.channels_last, known.compile) == (
            compute.amp == "off",
            compute.channels_last,
            compute.compile,
        )
        if alike or rate.source == rates.USER_SOURCE:
            return known
    raise UsageError(
        f"{emulation.name} has no rate for the current {compute.label()}. "
        "Give your own with --emulate."
    )


def _grid(
    config: Config, sweep: bool, amp: list[str], batch_size: int = BATCH_SIZE
) -> list[Compute]:
    axes = (
        config.get("batch_size", [batch_size]),
        config.get("compile", [False]),
        config.get("amp", ["off", *amp] if sweep else ["off"]),
        config.get("channels_last", [False, True] if sweep else [False]),
    )
    return [
        Compute(batch_size=n, compile=c, amp=a, channels_last=last)
        for n, c, a, last in product(*axes)
    ]


def _train(target: Target, config: Config, sweep: bool, amp_types: tuple[str, ...]) -> None:
    batch_size = CPU_BATCH_SIZE if target.device == "cpu" else BATCH_SIZE
    target.computes = _grid(config, sweep, list(amp_types), batch_size)
    supported = [c for c in target.computes if c.amp == "off" or c.amp in amp_types]
    hopeless = sorted({c.amp for c in target.computes} - {c.amp for c in supported})
    reason = f"this {target.device} device has no hardware for it, and would be many times slower"
    if hopeless and supported:  # Asked for alone, it runs all the same.
        target.computes = supported
        target.notes.append(f"Dropped AMP {' and '.join(hopeless)}: {reason}.")
    elif hopeless or (sweep and not amp_types and "amp" not in config):
        target.notes.append(
            f"AMP is {'slow' if hopeless else 'not swept'}: "
            f"this {target.device} device has no hardware for it."
        )


def _emulate(target: Target, config: Config, sweep: bool) -> None:
    asked: str = config.get("emulate", rates.DEFAULT_GPU)
    if given := rates.given_rate(asked):
        _keep_first(
            target,
            config,
            ("batch_size", "amp", "channels_last", "compile"),
            "a given rate is one level of demand",
        )
        found = [
            Rate(compute=_grid(config, False, [])[0], images_per_s=given, source=rates.USER_SOURCE)
        ]
        name = f"accelerator of {given:,g} images/s"
    elif rates.names_results(asked):
        name, found = _measured_rates(target, config, Path(asked), sweep)
    else:
        name, found = (
            str(rates.gpu_key(asked)).upper(),
            _published_rates(target, config, asked, sweep),
        )
    target.computes = [rate.compute for rate in found if _is_wanted(rate.compute, config)][
        : None if sweep else 1
    ]
    if not target.computes:
        known = "; ".join(rate.compute.label() for rate in found) or "other settings"
        raise UsageError(
            f"there is no rate for these settings on {name}, only for {known}. Change them, "
            "or give a rate."
        )
    target.stock = found[0].compute
    target.emulation = Emulation(name=name, rates=tuple(found), by_default="emulate" not in config)


def _published_rates(target: Target, config: Config, gpu: str, sweep: bool) -> list[Rate]:
    rows = rates.published(gpu, target.model, target.image_size)
    reason = "a published rate is a level of demand, whatever the batch size or AMP type"
    _keep_first(target, config, ("batch_size",), reason)
    amp = [each for each in config.get("amp", ()) if each != "off"] or ["fp16"]
    if len(amp) > 1:
        target.notes.append(f"Dropped AMP {amp[1]}: {reason}.")
    batch_size = config.get("batch_size", [BATCH_SIZE])[0]
    every = _grid({"batch_size": [batch_size], "compile": [False, True]}, True, amp[:1])
    found = [
        Rate(compute=c, images_per_s=r.images_per_s, source=r.source)
        for c in every
        for r in rows
        if r.covers(c)
    ]
    asked = dict.fromkeys(replace(c, batch_size=batch_size) for c in _grid(config, sweep, amp[:1]))
    missing = [c.label() for c in asked if c in every and not any(row.covers(c) for row in rows)]
    if missing:
        target.notes.append(
            f"No rate is published for {' or '.join(map(repr, missing))}, so that is left out."
        )
    return found


def _measured_rates(
    target: Target, config: Config, path: Path, sweep: bool
) -> tuple[str, list[Rate]]:
    evidence = Evidence(results.load(path))
    job, gpu = evidence.job, evidence.results.machine.gpu
    name = gpu.name if gpu and job.device == "cuda" else f"{job.device} device"
    computes = dict.fromkeys(
        [*([s.compute] if (s := evidence.plan.stock) else []), *evidence.plan.computes]
    )
    found = [
        Rate(compute=compute, images_per_s=ceiling.value, source=f"a run on the real {name}")
        for compute in computes
        if not job.emulation and (ceiling := evidence.ceiling(compute))
    ]
    if not found:
        raise UsageError(
            f"{path} has no measured ceiling. Give the results of a run with a real model."
        )
    for key in ("model", "image_size"):
        if config.get(key, getattr(job, key)) != getattr(job, key):
            raise UsageError(
                f"{path} was measured with {key} {getattr(job, key)}, not {config[key]}. "
                "Leave that flag out."
            )
    target.model, target.image_size = job.model, job.image_size
    return name, found


def _is_wanted(compute: Compute, config: Config) -> bool:
    return all(value in config.get(key, [value]) for key, value in vars(compute).items())


def _keep_first(
    target: Target, config: Config, keys: tuple[str, ...], reason: str, ignored: bool = False
) -> None:
    if dropped := [key for key in keys if len(config.get(key, ())) > (not ignored)]:
        target.notes.append(f"Dropped the {' and '.join(dropped)} axis: {reason}.")
