"""A setting in the forms that users paste. Paths go in as literals, never as code."""

import glob
import shlex
import textwrap
from collections.abc import Iterator
from pathlib import PurePath

from loadbench.analysis.point import Point
from loadbench.data.names import default_output, tfds_name
from loadbench.schema.base import Frozen
from loadbench.schema.results import Results
from loadbench.settings.file import toml_text

DEVICE = 'device = "cuda" if torch.cuda.is_available() else "cpu"'
NORMALIZE = "images = (images.float() - mean) / std"
STATISTICS = """\
mean = 255 * torch.tensor([0.485, 0.456, 0.406], device=device).view(3, 1, 1)
std = 255 * torch.tensor([0.229, 0.224, 0.225], device=device).view(3, 1, 1)"""
_DTYPES = {"fp16": "float16", "bf16": "bfloat16"}


class Snippets(Frozen):
    prepare: str | None
    """The command that writes the shards which the others read, if they do not exist yet."""
    config: str
    create_loader: str
    pytorch: str | None
    """With no loadbench import, where the backend allows that."""
    timm: str | None


def snippets(point: Point, results: Results) -> Snippets:
    plain = pytorch_loader(point, results)
    return Snippets(
        prepare=conversion(point, results),
        config=toml_text(point.config),
        create_loader=_script(
            ["import torch", "import loadbench", "", DEVICE, create_call(point, results)],
            point,
            own=True,
        ),
        pytorch=_script([plain], point, own=False) if plain else None,
        timm=_timm(point, results),
    )


def conversion(point: Point, results: Results) -> str | None:
    if point.format in results.data.sources:
        return None
    return shlex.join(["loadbench", "shard", _paths(results)[0], "--format", point.format])


def create_call(point: Point, results: Results) -> str:
    paths = _paths(results)
    if conversion(point, results):
        paths = [str(default_output(PurePath(paths[0])))]
    config = point.config
    arguments = {"backend": point.backend, "batch_size": point.batch_size, "workers": point.workers}
    arguments |= {
        key: config[key]
        for key in ("image_size", "augment", "image_key", "label_key")
        if key in config
    }
    arguments |= {"channels_last": True} if point.channels_last else {}
    arguments |= {"normalize": "workers"} if point.normalize == "workers" else {}
    arguments |= {"data_format": point.format} if "data_format" in config else {}
    arguments |= {"pin_memory": False} if config.get("pin_memory") == [False] else {}
    arguments |= (
        {"options": {key: point.options[key] for key in config["set"]}} if "set" in config else {}
    )
    lines = [
        repr(paths if len(paths) > 1 else paths[0]),
        *(f"{k}={v!r}" for k, v in arguments.items()),
        "device=device",
    ]
    return "loader = loadbench.create_loader(\n" + "".join(f"    {line},\n" for line in lines) + ")"


def pytorch_loader(point: Point, results: Results) -> str | None:
    """The backend's own code, with the data's place filled in."""
    if not point.code:
        return None
    place = results.data.sources.get(point.format)
    if place is None:
        place = f"{glob.escape(str(default_output(PurePath(_paths(results)[0]))))}/train-*.tar"
    imports, _, body = point.code.partition("\n\n")
    return f"{imports}\n\ndata = {place!r}\n{DEVICE}\n{body}"


def step_lines(point: Point) -> Iterator[str]:
    loss = "loss = torch.nn.functional.cross_entropy(model(images), labels)"
    if point.amp == "off":
        yield loss
    else:
        yield f"with torch.autocast(device, dtype=torch.{_DTYPES[point.amp]}):\n    {loss}"
    if point.amp == "fp16":
        yield "scaler.scale(loss).backward()\nscaler.step(optimizer)\nscaler.update()"
    else:
        yield "loss.backward()\noptimizer.step()"


def _script(head: list[str], point: Point, own: bool) -> str:
    """`own` is loadbench's loader, whose batches are ready for the model."""
    uint8, layout = (
        not own and point.normalize == "device",
        ", memory_format=torch.channels_last" * point.channels_last,
    )
    head += [STATISTICS] * uint8 + ["scaler = torch.amp.GradScaler(device)"] * (point.amp == "fp16")
    loop = (
        []
        if own
        else [
            f"images = images.to(device, non_blocking=True{layout})",
            "labels = labels.to(device, non_blocking=True)",
        ]
    )
    loop += [NORMALIZE] * uint8 + ["optimizer.zero_grad()", *step_lines(point)]
    body = [f"model = model.to(device{layout})", *["model = torch.compile(model)"] * point.compile]
    body += ["for images, labels in loader:", _indented(loop)]
    return "\n".join([*head, "", "", "def train_epoch(model, optimizer):", _indented(body)])


def _timm(point: Point, results: Results) -> str | None:
    if not results.plan.candidate(point.setting.pipeline).in_timm:
        return None
    source = PurePath(_paths(results)[0])
    place = PurePath(results.data.sources.get(point.format, ""))
    if point.format == "folder":
        words = ["--data-dir", str(place.parent), "--train-split", place.name]
    elif conversion(point, results):
        dataset = "wds/" if point.format == "webdataset" else f"tfds/{tfds_name(source.name)}"
        words = ["--data-dir", str(default_output(source)), "--dataset", dataset]
    else:  # Whether timm can read the user's own shards depends on metadata that is not kept.
        return None
    job = results.plan.job
    words += ["--model", job.model, "--num-classes", str(results.data.classes)]
    words += ["--img-size", str(job.image_size)]
    words += ["--batch-size", str(point.batch_size), "--workers", str(point.workers)]
    words += ["--amp", "--amp-dtype", _DTYPES[point.amp]] if point.amp != "off" else []
    switches = {
        "--channels-last": point.channels_last,
        "--pin-mem": point.pin_memory,
        "--torchcompile": point.compile,
    }
    return shlex.join(
        ["python", "train.py", *words, *(flag for flag, on in switches.items() if on)]
    )


def _paths(results: Results) -> list[str]:
    return list(results.data.paths) or [str(PurePath(results.data.sources["folder"]).parent)]


def _indented(lines: list[str]) -> str:
    return textwrap.indent("\n".join(lines), "    ")
