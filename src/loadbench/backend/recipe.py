"""The work that every backend does, so that their rates can be compared."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from importlib.util import find_spec
from typing import Any

from loadbench.util.errors import LoadbenchError

# ImageNet's mean and standard deviation for each channel, on a scale of 0 to 1.
MEAN = (0.485, 0.456, 0.406)
STD = (0.229, 0.224, 0.225)

# torchvision's RandomResizedCrop: the share of the image's area, the aspect ratio, and how many
# random boxes it tries before it falls back on a central one.
CROP_SCALE = (0.08, 1.0)
CROP_RATIO = (3 / 4, 4 / 3)
CROP_ATTEMPTS = 10

# Encoded samples that one rank's shuffle buffers hold in all. Shards are shuffled when they are
# written, so this only has to vary the batches between epochs.
SHUFFLE_SAMPLES = 1024


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """A training augmentation, which users choose with `--augment`."""

    steps: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    """The torchvision transforms that follow the crop and the flip, with their arguments."""
    timm_arguments: Mapping[str, Any] = field(default_factory=dict)
    """Or else the arguments with which timm's `create_transform` makes the whole transform."""

    @property
    def needs_floats(self) -> bool:
        """Whether a step follows normalising, so that the device cannot be left to normalise."""
        return "re_prob" in self.timm_arguments


RECIPES = {
    "basic": Recipe(),
    "colorjitter": Recipe(
        steps={"ColorJitter": {"brightness": 0.4, "contrast": 0.4, "saturation": 0.4}}
    ),
    "randaugment": Recipe(steps={"RandAugment": {}}),
    "trivialaugment": Recipe(steps={"TrivialAugmentWide": {}}),
    "deit": Recipe(
        timm_arguments={
            "interpolation": "bicubic",
            "auto_augment": "rand-m9-mstd0.5-inc1",
            "re_prob": 0.25,
            "re_mode": "pixel",
        }
    ),
}


def find_recipe(name: str) -> Recipe:
    """Look up a recipe, and check that it can run here. A backend's own needs nothing of ours."""
    recipe = RECIPES.get(name, Recipe())
    if recipe.timm_arguments and not find_spec("timm"):
        raise LoadbenchError(f"the {name} recipe needs timm. Run `pip install timm`.")
    return recipe


def eval_short_side(image_size: int) -> int:
    """Compute the size to which evaluation resizes an image before its centre crop.

    Args:
        image_size: The side of the crop, in pixels.

    Returns:
        The length of the resized image's short side, in pixels.

    Example:
        >>> eval_short_side(224)
        256
    """
    return round(image_size * 256 / 224)
