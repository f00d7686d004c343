"""What `doctor` prints."""

import json
from collections.abc import Sequence

from loadbench.report.blocks import Block, Item, Items, Paragraph, Table
from loadbench.schema.machine import Finding


def blocks(findings: Sequence[Finding]) -> list[Block]:
    rows = []
    fixes = []
    for finding in findings:
        if finding.fix:
            rows.append(["fix", finding.topic, finding.text])
            fixes.append(Item(f"{finding.topic}: {finding.fix}"))
        else:
            rows.append(["ok", finding.topic, finding.text])
    table = Table(["", "", ""], rows, text_columns=3)
    if not fixes:
        return [table, Paragraph("Nothing to fix.")]
    return [table, Items(fixes)]


def as_json(findings: Sequence[Finding]) -> str:
    listed = [finding.model_dump() for finding in findings]
    return json.dumps({"report_version": 1, "findings": listed}, indent=2)
