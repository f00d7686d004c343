"""The whole report: the answer, then its evidence, then what to doubt."""

from collections.abc import Callable, Iterator, Sequence

from loadbench.advise.advice import Advice
from loadbench.advise.point import Point
from loadbench.advise.recommend import Recommendation
from loadbench.config import command_line
from loadbench.report import cluster, phrases, summary
from loadbench.report.blocks import Block, Chart, Code, Fold, Heading, Item, Items, Paragraph, Table
from loadbench.words import count, duration, figure, size, switch

# An exhaustive run measures many settings; the JSON and CSV forms have them all.
SHOWN_SETTINGS = 12


def full(advice: Advice) -> list[Block]:
    sections = (
        ("Recommendations", recommendations),
        ("The best setting, to paste", to_paste),
        ("Scaling", cluster.scaling),
        ("Where training stops being input-bound", knees),
        ("Settings that ran end to end", measured),
        ("Where the time goes", time_spent),
        ("What if", what_if),
        ("Failures and warnings", doubts),
        ("This run", context),
    )
    blocks = list(summary.opening(advice))
    for title, section in sections:
        if content := list(section(advice)):
            blocks += [Heading(title), *content]
    return blocks


def single(advice: Advice) -> list[Block]:
    """What `run` prints."""
    return [*summary.opening(advice), *time_spent(advice), *doubts(advice)]


def scaled(advice: Advice) -> list[Block]:
    """What `scale` prints."""
    sections = (summary.opening, cluster.remedies, cluster.scaling, cluster.rank_waits, doubts)
    return [block for section in sections for block in section(advice)]


def recommendations(advice: Advice) -> Iterator[Block]:
    yield from cluster.remedies(advice)
    if advice.verdict == "communication-bound" and not advice.scaling:
        yield Paragraph("The network is the limit. `loadbench scale` measures the remedies.")
    yield from summary.best(advice)
    if advice.recommendations:
        yield Items([_recommendation(step) for step in advice.recommendations], numbered=True)
        if len(advice.recommendations) > 1:
            yield Paragraph("Each gain is over the step before it, so they multiply.", "aside")
    elif advice.baseline and advice.best:
        yield summary.change_nothing(advice)


def to_paste(advice: Advice) -> Iterator[Block]:
    if not (forms := advice.snippets) or not advice.best or not summary.has_news(advice):
        yield from summary.paste(advice)
        return
    if forms.prepare:
        yield Fold("First, write the shards", [Code(forms.prepare)], open=True)
    yield Fold("With loadbench's loader", [Code(forms.create_loader, "python")])
    if forms.pytorch:
        yield Fold("In plain PyTorch", [Code(forms.pytorch, "python")])
    if forms.timm:
        yield Fold("As flags for timm", [Code(forms.timm)])
    yield Fold("As a config file", [Code(forms.config, "toml")])
    yield Fold("To measure it again", [Code(command_line("run", advice.best.config))])


def _recommendation(step: Recommendation) -> Item:
    body: list[Paragraph | Code] = []
    if step.gain and step.before and step.after:
        before, after = (f"{phrases.rate(e)} ({e.basis})" for e in (step.before, step.after))
        body.append(Paragraph(f"From {before} to {after} images/s."))
    body.append(Paragraph(f"Cost: {' '.join(step.costs) or 'none found.'}", "aside"))
    body += [Code(step.command)] if step.command else []
    body += [Code(step.code, "python")] if step.code else []
    return Item(summary.step_title(step), body)


def knees(advice: Advice) -> Iterator[Block]:
    if advice.command != "sweep":
        return
    yield Chart(
        "workers",
        "Measured supply against workers, with 95% intervals. "
        "Throughput is the lower of a supply and a dashed ceiling; rings mark the knees.",
    )
    yield Chart(
        "map",
        "Each loader against each compute setting: the workers at the knee, or input-bound, "
        "and the cores that would feed it (predicted). * Predicted from supply.",
    )
    yield Fold("The same, as tables", list(_knee_tables(advice)), repeats_a_chart=True)


def _knee_tables(advice: Advice) -> Iterator[Block]:
    yield from summary.knees(advice, advice.loaders)
    if sources := [c for c in advice.ceilings if c.source]:
        named = "; ".join(
            f"{phrases.compute_label(c.compute, advice) or 'the rate'}: {c.source}" for c in sources
        )
        yield Paragraph(f"Sources of the emulated rates. {named}.", "aside")
    computes = [c.compute for c in advice.ceilings if c.images_per_s][: 2 * summary.KNEE_COLUMNS]
    rows = [
        [loader.label, *(figure(cores[c], 2) if cores.get(c) else "–" for c in computes)]
        for loader in advice.loaders
        if any((cores := {row.compute: row.cores_needed or 0 for row in loader.knees}).values())
    ]
    if rows:
        names = (
            phrases.compute_label(c, advice).replace("channels_last", "NHWC") or "cores"
            for c in computes
        )
        yield Table(["Cores to feed it (predicted)", *names], rows)


def measured(advice: Advice) -> Iterator[Block]:
    points = advice.measured[:SHOWN_SETTINGS]
    if advice.command != "sweep" or not points:
        return
    columns: dict[str, Callable[[Point], str]] = {
        "Setting": lambda p: phrases.setting(p, advice),
        "verdict": lambda p: p.verdict or "",
        points[0].basis: lambda p: phrases.rate(p.rate),
        "predicted": lambda p: (
            figure(p.predicted_images_per_s, 2) if p.predicted_images_per_s else ""
        ),
        "trials": lambda p: str(p.trials),
    }
    columns = {name: cell for name, cell in columns.items() if any(map(cell, points))}
    rows = [[cell(point) for cell in columns.values()] for point in points]
    yield Table(list(columns), rows, text_columns=1 + ("verdict" in columns))
    more = f" The {len(advice.measured) - len(points)} slower ones are left out." * (
        len(advice.measured) > len(points)
    )
    yield Paragraph(f"Images per second, with 95% intervals.{more}", "aside")


def time_spent(advice: Advice) -> Iterator[Block]:
    points = {
        name: p
        for name, p in (("baseline", advice.baseline), ("best", advice.best))
        if p and p.trials
    }
    if len({point.setting for point in points.values()}) == 1:
        points = {advice.best.basis if advice.best else "": next(iter(points.values()))}
    yield Chart(
        "step",
        "A step's time in each setting that ran end to end "
        f"({'emulated' if advice.emulated else 'measured'}).",
    )
    yield Chart(
        "stages",
        "CPU cost by stage (measured). Where a library fuses augmenting and collating, "
        "they count as one.",
    )
    rows = [_step_rows(point) | _resource_rows(point) for point in points.values()]
    if names := dict.fromkeys(name for row in rows for name in row):
        yield Table(
            ["", *points], [[name, *(row.get(name, "–") for row in rows)] for name in names]
        )
    yield from cluster.rank_waits(advice)
    stages = [
        [
            loader.label,
            ", ".join(f"{name} {1000 * s:.2f}" for name, s in loader.stage_cpu_s.items()),
        ]
        for loader in advice.loaders
        if loader.stage_cpu_s
    ]
    if stages:
        yield Table(["Loader", "CPU ms per image, by stage (measured)"], stages, text_columns=2)
    if storage := advice.storage:
        source = "storage" if storage.uncached else "cache, as eviction was not confirmed"
        reads = advice.best.images_per_s * advice.data.bytes_per_image if advice.best else 0
        yield Paragraph(
            f"The source ({storage.file_system}) gave {size(storage.random_bytes_per_s)}/s in "
            f"small random reads and {size(storage.sequential_bytes_per_s)}/s in order, to "
            f"{storage.readers} readers, from {source}. Uncached, "
            f"the best setting needs {size(reads)}/s."
        )


def _step_rows(point: Point) -> dict[str, str]:
    total = sum(point.step_s.values())
    rows = {
        f"{phrases.PHASES.get(phase, phase)}, "
        "ms a step": f"{1000 * seconds:,.1f} ({seconds / total:.0%})"
        for phase, seconds in point.step_s.items()
    }
    for cause, name in (
        ("contention", "contention with the loader"),
        ("communication", "the network"),
    ):
        if point.losses.get(cause, 0) >= 0.005:
            rows[f"lost to {name}"] = f"{point.losses[cause]:.0%}"
    return rows


def _resource_rows(point: Point) -> dict[str, str]:
    used = point.resources
    rows: Sequence[tuple[str, float | None, Callable[[float], str]]] = (
        ("whole copy, ms a step", used.copy_s, lambda s: f"{1000 * s:.1f}"),
        ("host's launch time, ms a step", used.launch_s, lambda s: f"{1000 * s:.1f}"),
        ("GPU utilisation", used.gpu_utilization, "{:.0%}".format),
        ("GPU memory", used.gpu_memory_bytes, size),
        ("cores used", used.cores_used, "{:.1f}".format),
        ("throttled by the CPU quota", used.throttled_share, "{:.0%}".format),
        ("peak memory (PSS)", used.pss_bytes, size),
        ("peak growth of /dev/shm", used.shared_bytes, size),
        ("read from storage", used.read_bytes_per_s, lambda rate: f"{size(rate)}/s"),
        ("first batch", used.first_batch_s, duration),
        ("stall at an epoch's start", used.epoch_start_s, duration),
    )
    return {name: show(value) for name, value, show in rows if value is not None}


def what_if(advice: Advice) -> Iterator[Block]:
    for case in advice.what_if:
        storage = (
            f", and {size(case.needs[0].storage_bytes_per_s)}/s from storage" if case.needs else ""
        )
        yield Paragraph(
            f"Predicted for {case.gpus} × {case.name}, each at {figure(case.images_per_s)} "
            f"images/s ({case.source}): these cores{storage}."
        )
        yield Table(
            ["Loader", "cores per GPU", "cores in all", "main process"],
            [
                [
                    n.label,
                    figure(n.cores_per_gpu, 2),
                    figure(n.cores_per_gpu * case.gpus, 2),
                    "keeps up" if n.main_process_keeps_up else "too slow",
                ]
                for n in case.needs
            ],
        )


def doubts(advice: Advice) -> Iterator[Block]:
    failures = [
        f"{p.what}, {count(p.trials, 'trial')} ({p.status}): {p.cause}. {p.remedy}"
        for p in advice.problems
    ]
    fixes = [f"{each.topic}: {each.text}. {each.fix}" for each in advice.findings if each.fix]
    notes = advice.notes if advice.command != "sweep" else ()
    if lines := [*failures, *advice.warnings, *fixes, *notes]:
        yield Items([Item(line) for line in lines])
    yield from (
        Code(each.traceback.rstrip(), "python") for each in advice.problems if each.traceback
    )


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
