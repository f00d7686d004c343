"""The right answer for each fault of `known_script.py`, and its data. This loads no torch."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

SCRIPT = Path(__file__).with_name("known_script.py")
PICTURES = 64


@dataclass(frozen=True)
class Answer:
    verdict: str
    cause_kind: str | None = None
    cause_name: str | None = None
    waits: bool | None = None

    def is_given_by(self, report: dict[str, Any]) -> bool:
        cause = report["cause"] or {}
        wanted = {"kind": self.cause_kind, "name": self.cause_name, "waits": self.waits}
        agrees = all(cause.get(key) == value for key, value in wanted.items() if value is not None)
        return report["verdict"] == self.verdict and agrees and bool(cause) == bool(self.cause_kind)


ANSWERS = {
    "slow-transform": Answer("input-bound", "transform", "Sharpen", waits=False),
    "sleeping-transform": Answer("input-bound", "transform", "AskServer", waits=True),
    "slow-collate": Answer("input-bound", "collate", "pad_and_collate", waits=False),
    "slow-epoch-starts": Answer("input-bound", "epoch-start"),
    "slow-storage": Answer("input-bound", "read", waits=True),
    "none": Answer("compute-bound"),
}


def write_pictures(root: Path) -> None:
    """Write pictures so small that only the planted fault is slow."""
    (root / "noise").mkdir(parents=True)
    rng = np.random.default_rng(0)
    for number in range(PICTURES):
        pixels = rng.integers(0, 256, (48, 48, 3), np.uint8)
        Image.fromarray(pixels).save(root / "noise" / f"{number}.jpg")
