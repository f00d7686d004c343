"""The report's section on the machine, the data and the command."""

from collections.abc import Iterator

from loadbench.report.blocks import Block, Code, Item, Items, Paragraph, Table
from loadbench.report.document import Advice
from loadbench.settings.file import command_line
from loadbench.util.formatting import count, size, switch


def context(advice: Advice) -> Iterator[Block]:
    rows = _data_rows(advice) | _machine_rows(advice)
    yield Table(["", ""], [[name, text] for name, text in rows.items() if text], text_columns=2)
    if advice.notes and advice.command == "sweep":
        yield Items([Item(note) for note in advice.notes])
    if advice.command != "watch":
        yield Paragraph("To repeat it:")
        yield Code(command_line(advice.command, advice.config))


def _data_rows(advice: Advice) -> dict[str, str]:
    data, job = advice.data, advice.job
    where = "emulated" if job.emulation else f"on {job.device}"
    if not data.sources:
        return {
            "Model": "none" if job.loader_only else f"{job.model}, {where}",
            "Data": data.location,
        }
    amounts = (count(data.samples, "image"), count(data.classes, "class"), size(data.size_bytes))
    return {
        "Model": "none" if job.loader_only else f"{job.model} at {job.image_size} pixels, {where}",
        "Data": f"{' '.join(data.paths) or 'the generated sample set'}: {', '.join(amounts)}",
        "Measured": f"{count(data.measured_samples, 'image')}, {job.cache}, in {data.location}",
    }


def _machine_rows(advice: Advice) -> dict[str, str]:
    machine = advice.machine
    cores = count(machine.cpus, "core")
    cores += f", under a quota of {machine.cpu_quota:g}" if machine.cpu_quota else ""
    used = (pair for loader in advice.loaders for pair in loader.details.items())
    software = dict.fromkeys(f"{k} {v}" for k, v in (*machine.versions.items(), *used))
    rows = {
        "Host": f"{machine.cpu}, {cores}, {size(machine.memory_bytes)} of memory",
        "Software": ", ".join([machine.system, *software]),
    }
    if gpu := machine.gpu:
        rows["GPU"] = (
            f"{gpu.count} × {gpu.name}, CUDA {gpu.cuda}, cuDNN {gpu.cudnn}, TF32 "
            f"{switch(gpu.tf32_convolutions)} in convolutions, {switch(gpu.tf32_matmul)} in matmul"
        )
    return rows
