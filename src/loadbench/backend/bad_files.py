"""What takes the place of a sample that cannot be loaded, when the user asks to skip it."""

import random
from collections.abc import Iterator

# This many bad samples in a row are no accident: the disk or the server has gone.
MAX_STAND_INS = 16


def stand_ins(index: int, samples: int, seed: int) -> Iterator[int]:
    """Choose the samples to try, one after another, in the place of a bad one.

    If none of them loads, raise the error of the last.

    Args:
        index: The bad sample's number.
        samples: The number of samples in the data.
        seed: Together with `index` it decides the choice, so that a run repeats exactly.

    Example:
        >>> next(stand_ins(0, samples=2, seed=7))
        1
    """
    rng = random.Random(f"{seed} {index}")
    others = rng.sample(range(1, samples), min(MAX_STAND_INS, samples - 1))
    for distance in others:
        yield (index + distance) % samples
