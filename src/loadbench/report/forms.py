"""Every form that a report takes."""

import json
from pathlib import Path

from loadbench.report import details, markdown, text, trace, trials
from loadbench.report.blocks import Heading
from loadbench.report.document import Advice
from loadbench.schema.results import Results
from loadbench.util.files import write_text


def render(form: str, advice: Advice, results: Results) -> str:
    if form == "json":
        return json.dumps(advice.model_dump(), indent=2) + "\n"
    if form in ("trace", "csv"):
        return trace.render(results) if form == "trace" else trials.as_csv(results)
    blocks = details.full(advice)
    if form == "html":
        from loadbench.report import html  # Its plotting library is slow to import.

        return html.render([*blocks, Heading("Every trial"), trials.as_table(results)], advice)
    return markdown.render(blocks) if form == "md" else text.render(blocks)


def write_beside(out: Path, advice: Advice, results: Results, *, trace: bool) -> None:
    """The files that go with a results file. One left by an earlier run is brought up to date."""
    for form in ("md", "html"):
        write_text(out / f"report.{form}", render(form, advice, results))
    if advice.snippets:
        write_text(out / "best.toml", advice.snippets.config + "\n")
    if trace or (out / "trace.json").exists():
        write_text(out / "trace.json", render("trace", advice, results))


def run_json(advice: Advice) -> str:
    """What `run --json` prints: the one setting's figures, at the top level."""
    failure = advice.problems[0] if advice.problems else None
    figures = advice.best.model_dump() if advice.best else {}
    stages = advice.loaders[0].stage_cpu_s
    return json.dumps(
        {
            "report_version": advice.report_version,
            "status": failure.status if failure and not advice.best else "ok",
            "emulated": advice.emulated,
            "images_per_s": None,
            "ceiling_images_per_s": None,
            "verdict": None,
            **figures,
            "stage_cpu_s": stages,
            **advice.model_dump(include={"problems", "warnings", "notes", "job"}),
        },
        indent=2,
    )
