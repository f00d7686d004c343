"""Write a setting in the forms that users paste. Paths go in as literals, never as code."""

import glob
import shlex
import textwrap
from pathlib import PurePath
from typing import Any

from loadbench.analysis.point import Point
from loadbench.backend.recipe import MEAN, STD
from loadbench.data.names import default_output, tfds_name
from loadbench.report.axes import PLAIN_STEP, compute_wordings
from loadbench.schema.base import Frozen
from loadbench.schema.data import DataInfo
from loadbench.schema.results import Results
from loadbench.settings.writing import toml_text

DEVICE = 'device = "cuda" if torch.cuda.is_available() else "cpu"'
NORMALIZE = "images = (images.float() - mean) / std"
STATISTICS = f"""\
mean = 255 * torch.tensor({list(MEAN)}, device=device).view(3, 1, 1)
std = 255 * torch.tensor({list(STD)}, device=device).view(3, 1, 1)"""

# The config keys that `create_loader` takes under the same name.
_LOADER_KEYS = ("image_size", "augment", "image_key", "label_key")


class Snippets(Frozen):
    """A setting, ready to paste."""

    prepare: str | None
    """The command that writes the shards which the others read, if they do not exist yet."""
    config: str
    create_loader: str
    pytorch: str | None
    """With no loadbench import, where the backend allows that."""
    timm: str | None


def snippets(point: Point, results: Results) -> Snippets:
    """Write a setting in every form that it has. The run must have read the data itself."""
    data = results.data
    prepare = None
    if _needs_shards(point, data):
        prepare = shard_command(point, data)
    return Snippets(
        prepare=prepare,
        config=toml_text(point.config),
        create_loader=_loadbench_script(point, data),
        pytorch=_pytorch_script(point, data),
        timm=_timm_command(point, results),
    )


def shard_command(point: Point, data: DataInfo) -> str:
    """Write the command that converts the user's data to the setting's format."""
    return shlex.join(["loadbench", "shard", _source_paths(data)[0], "--format", point.format])


def create_call(point: Point, data: DataInfo) -> str:
    """Write the call of `create_loader` that makes the setting's loader."""
    paths = _source_paths(data)
    if _needs_shards(point, data):
        paths = [str(_shard_folder(data))]
    arguments = [repr(paths) if len(paths) > 1 else repr(paths[0])]
    arguments += [f"{name}={value!r}" for name, value in _loader_arguments(point).items()]
    arguments.append("device=device")
    lines = [f"    {argument}," for argument in arguments]
    return "\n".join(["loader = loadbench.create_loader(", *lines, ")"])


def pytorch_loader(point: Point, data: DataInfo) -> str | None:
    """Fill the data's place into the backend's own code. None if the backend gave no code."""
    if not point.code:
        return None
    if _needs_shards(point, data):
        place = f"{glob.escape(str(_shard_folder(data)))}/train-*.tar"
    else:
        place = data.sources[point.format]
    imports, _, body = point.code.partition("\n\n")
    return f"{imports}\n\ndata = {place!r}\n{DEVICE}\n{body}"


def _loader_arguments(point: Point) -> dict[str, Any]:
    config = point.config
    arguments: dict[str, Any] = {
        "backend": point.backend,
        "batch_size": point.batch_size,
        "workers": point.workers,
    }
    arguments |= {key: config[key] for key in _LOADER_KEYS if key in config}
    for wording in compute_wordings(point.setting.compute):
        arguments |= wording.loader_arguments
    if point.normalize == "workers":
        arguments["normalize"] = "workers"
    if "data_format" in config:
        arguments["data_format"] = point.format
    if config.get("pin_memory") == [False]:
        arguments["pin_memory"] = False
    if "set" in config:
        arguments["options"] = {knob: point.options[knob] for knob in config["set"]}
    return arguments


def _loadbench_script(point: Point, data: DataInfo) -> str:
    head = ["import torch", "import loadbench", "", DEVICE, create_call(point, data)]
    return _script(point, head, batch_lines=[])  # Its batches are ready for the model.


def _pytorch_script(point: Point, data: DataInfo) -> str | None:
    loader = pytorch_loader(point, data)
    if not loader:
        return None
    head = [loader]
    batch_lines = [
        f"images = images.to({_to_arguments(point, 'non_blocking=True')})",
        "labels = labels.to(device, non_blocking=True)",
    ]
    if point.normalize == "device":
        head.append(STATISTICS)
        batch_lines.append(NORMALIZE)
    return _script(point, head, batch_lines)


def _script(point: Point, head: list[str], batch_lines: list[str]) -> str:
    """Add a training function to `head`, which makes the loader. `batch_lines` start each step."""
    wordings = compute_wordings(point.setting.compute)
    setup_lines = [each.setup_line for each in wordings if each.setup_line]
    model_lines = [each.model_line for each in wordings if each.model_line]
    step = next((each.step for each in wordings if each.step), PLAIN_STEP)
    body = [
        f"model = model.to({_to_arguments(point)})",
        *model_lines,
        "for images, labels in loader:",
        _indented([*batch_lines, "optimizer.zero_grad()", step]),
    ]
    function = ["def train_epoch(model, optimizer):", _indented(body)]
    return "\n".join([*head, *setup_lines, "", "", *function])


def _to_arguments(point: Point, *extra: str) -> str:
    wordings = compute_wordings(point.setting.compute)
    from_axes = [each.to_argument for each in wordings if each.to_argument]
    return ", ".join(["device", *extra, *from_axes])


def _timm_command(point: Point, results: Results) -> str | None:
    if not results.plan.candidate(point.setting.pipeline).in_timm:
        return None
    data_flags = _timm_data_flags(point, results.data)
    if not data_flags:
        return None
    switches: list[tuple[str, ...]] = []
    for wording in compute_wordings(point.setting.compute):
        if wording.timm_flags is None:
            return None
        switches.append(wording.timm_flags)
    if point.pin_memory:
        switches.append(("--pin-mem",))

    job = results.plan.job
    words = ["python", "train.py", *data_flags]
    words += ["--model", job.model, "--num-classes", str(results.data.classes)]
    words += ["--img-size", str(job.image_size)]
    words += ["--batch-size", str(point.batch_size), "--workers", str(point.workers)]
    for flags in sorted(switches):
        words += flags
    return shlex.join(words)


def _timm_data_flags(point: Point, data: DataInfo) -> list[str] | None:
    if point.format == "folder":
        split = PurePath(data.sources.get("folder", ""))
        return ["--data-dir", str(split.parent), "--train-split", split.name]
    if not _needs_shards(point, data):
        # Whether timm can read the user's own shards depends on metadata that is not kept.
        return None
    if point.format == "webdataset":
        dataset = "wds/"
    else:
        dataset = f"tfds/{tfds_name(PurePath(_source_paths(data)[0]).name)}"
    return ["--data-dir", str(_shard_folder(data)), "--dataset", dataset]


def _needs_shards(point: Point, data: DataInfo) -> bool:
    return point.format not in data.sources


def _source_paths(data: DataInfo) -> list[str]:
    """List the paths that the user gave, or else the generated sample set's."""
    return list(data.paths) or [str(PurePath(data.sources["folder"]).parent)]


def _shard_folder(data: DataInfo) -> PurePath:
    """Name the folder that `shard_command` writes."""
    return default_output(PurePath(_source_paths(data)[0]))


def _indented(lines: list[str]) -> str:
    return textwrap.indent("\n".join(lines), "    ")
