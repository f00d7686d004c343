"""Every trial as a row: for CSV, and for the page's sortable table."""

import csv
import io
from typing import Any

from loadbench.report.blocks import Table
from loadbench.schema.results import Results
from loadbench.util.formatting import figure, printable, switch


def rows(results: Results) -> list[dict[str, Any]]:
    found = []
    for number, record in enumerate(results.records, 1):
        setting, measurement = record.trial.setting, record.measurement
        steps, usage = (measurement.steps, measurement.usage) if measurement else (None, None)
        flat = setting.flat()
        flat["options"] = " ".join(
            f"{key}={switch(value)}" for key, value in flat["options"].items()
        )
        emulated = bool(results.plan.job.emulation) and record.trial.kind == "train"
        found.append(
            {
                "trial": number,
                "kind": record.trial.kind,
                "round": record.round,
                "label": results.plan.candidate(setting.pipeline).label,
                **flat,
                "ranks": record.trial.ranks or len(results.members) or 1,
                **vars(record.trial.exchange),
                "status": record.status,
                "basis": "emulated" if emulated else "measured",
                "images_per_s": record.images_per_s,
                "wait_share": steps and steps.share("wait"),
                "cores_used": usage and usage.cores,
                "pss_bytes": measurement and measurement.pss_bytes,
                "first_batch_s": measurement and measurement.first_batch_s,
                "cause": record.failure and record.failure.cause,
                "data": " ".join(results.data.paths),
            }
        )
    return found


def as_csv(results: Results) -> str:
    out, found = io.StringIO(), rows(results)
    writer = csv.writer(out, lineterminator="\n")
    writer.writerows([found[0].keys()] if found else [])
    writer.writerows(map(_inert, row.values()) for row in found)
    return out.getvalue()


def _inert(value: Any) -> Any:
    """A spreadsheet takes text that starts with one of these for a formula, unless it is quoted."""
    if not isinstance(value, str):
        return value
    return "'" * value.lstrip().startswith(("=", "+", "-", "@")) + printable(value)


def as_table(results: Results) -> Table:
    cells = []
    for row, record in zip(rows(results), results.records, strict=True):
        loads, trains = row["kind"] != "ceiling", row["kind"] in ("ceiling", "train")
        cells.append(
            [
                str(row["trial"]),
                row["kind"] + " (emulated)" * (row["basis"] == "emulated"),
                row["label"] * loads,
                record.trial.setting.compute.label(batch=True) * trains,
                row["status"],
                str(row["workers"]) * loads,
                figure(row["images_per_s"]) if row["images_per_s"] else "",
                f"{row['cores_used']:.1f}" if row["cores_used"] else "",
            ]
        )
    columns = ["#", "Kind", "Loader", "Compute", "Status", "Workers", "Images/s", "Cores"]
    return Table(columns, cells, text_columns=5, sortable=True)
