"""Build a model from its name: torchvision's, `timm:NAME`, or the user's `FILE.py:FUNCTION`."""

from importlib.util import find_spec
from typing import Any

import torch
from torchvision import models

from loadbench.util.errors import UsageError, unknown
from loadbench.util.usercode import load_function

_TIMM = "timm:"


def check_model(name: str) -> None:
    """Raise a `UsageError` if there is no such model."""
    if name.startswith(_TIMM):
        if not find_spec("timm"):
            raise UsageError(f"--model {name} needs timm. Install it with `pip install timm`.")
        import timm

        if not timm.is_model(name.removeprefix(_TIMM)):
            raise unknown("timm model", name.removeprefix(_TIMM), timm.list_models())
    elif ":" in name:
        load_function(name)
    elif name not in models.list_models(models):
        raise unknown("model", name, models.list_models(models))


def build_model(name: str, classes: int, image_size: int) -> torch.nn.Module:
    if name.startswith(_TIMM):
        return _from_timm(name.removeprefix(_TIMM), classes, image_size)
    if ":" in name:
        if not isinstance(own := load_function(name)(), torch.nn.Module):
            raise UsageError(f"{name} returned a {type(own).__name__}. Return a torch.nn.Module.")
        return own
    extra: dict[str, Any] = {}
    if name in ("googlenet", "inception_v3"):
        extra = {"aux_logits": False, "init_weights": False}
    elif name.startswith("vit_"):
        extra = {"image_size": image_size}
    elif name.startswith("maxvit"):
        extra = {"input_size": (image_size, image_size)}
    model: torch.nn.Module = models.get_model(name, weights=None, num_classes=classes, **extra)
    return model


def gradient_sizes(name: str, classes: int, image_size: int) -> list[int]:
    """The bytes of each parameter that is trained."""
    return [
        4 * p.numel()
        for p in build_model(name, classes, image_size).parameters()
        if p.requires_grad
    ]


def _from_timm(name: str, classes: int, image_size: int) -> torch.nn.Module:
    from timm.models import create_model, get_pretrained_cfg

    # Transformers are built for one size; convolutional models refuse the argument.
    fixed = getattr(get_pretrained_cfg(name), "fixed_input_size", False)
    extra: dict[str, Any] = {"img_size": image_size} if fixed else {}
    return create_model(name, num_classes=classes, **extra)
