"""Blocks as GitHub-flavoured Markdown."""

import re
import textwrap
from collections.abc import Sequence

from loadbench.report.blocks import (
    Block,
    Chart,
    Code,
    Fold,
    Heading,
    Items,
    Paragraph,
    Table,
    without_charts,
)
from loadbench.util.formatting import printable

_TONES = {"plain": "{}", "lead": "**{}**", "notice": "> **{}**", "aside": "_{}_"}


def render(blocks: Sequence[Block]) -> str:
    return "\n\n".join(map(_block, without_charts(blocks))) + "\n"


def _block(block: Block) -> str:
    match block:
        case Heading():
            return f"## {_text(block.text)}"
        case Paragraph():
            return _TONES[block.tone].format(_text(block.text))
        case Code():
            fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", block.text))])
            return f"{fence}{block.language}\n{printable(block.text)}\n{fence}"
        case Chart():
            return ""
        case Fold():
            return "\n\n".join([f"{_text(block.title)}:", *map(_block, block.body)])
        case Items():
            items = []
            for number, item in enumerate(block.items, 1):
                mark = f"{number}. " if block.numbered else "- "
                title = f"**{_text(item.title)}**" if item.body else _text(item.title)
                body = (textwrap.indent(_block(part), " " * len(mark)) for part in item.body)
                items.append("\n\n".join([mark + title, *body]))
            return ("\n\n" if block.numbered else "\n").join(items)
        case Table():
            rule = [":--" if n < block.text_columns else "--:" for n in range(len(block.columns))]
            rows = [map(_text, block.columns), rule, *(map(_text, row) for row in block.rows)]
            return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def _text(text: str) -> str:
    """Escape all that Markdown or GitHub would act on."""
    text = printable(text).replace("\n", "\\n")
    text = re.sub(r"[\\`*\[\]<>|~$&!]|(?<![^\W_])_|_(?![^\W_])|^[-+=#]", r"\\\g<0>", text)
    # A backslash does not stop a mention, an issue link or a bare URL; a word joiner does.
    return re.sub(r"@(?=\w)|#(?=\d)|:(?=//)|www(?=\.)", r"\g<0>&#8288;", text)
