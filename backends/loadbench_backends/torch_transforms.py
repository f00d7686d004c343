"""A request's recipe in torchvision's or timm's transforms, as an object and as code.

Importing this loads torch.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torchvision import transforms

from loadbench.backend import (
    CROP_RATIO,
    CROP_SCALE,
    MEAN,
    RECIPES,
    STD,
    LoadbenchError,
    Request,
    eval_short_side,
)

Transform = Callable[[Any], torch.Tensor]


def pillow_transform(request: Request) -> Transform:
    """Build the recipe in torchvision's own transforms, from a Pillow image to a tensor."""
    if _timm_arguments(request):
        return _timm_transform(request)
    steps = _crop_and_augment(request, transforms)
    if request.uint8:
        steps.append(transforms.PILToTensor())
    else:
        steps += [transforms.ToTensor(), transforms.Normalize(MEAN, STD)]
    composed: Transform = transforms.Compose(steps)
    return composed


def tensor_transform(request: Request) -> Transform:
    """Build the recipe for a uint8 tensor. Only the v2 transforms resize one unconverted."""
    from torchvision.transforms import v2

    steps = _crop_and_augment(request, v2)
    if _timm_arguments(request):  # timm's operations are Pillow's.
        steps = [v2.ToPILImage(), _timm_transform(request)]
    elif not request.uint8:
        steps += [v2.ToDtype(torch.float32, scale=True), v2.Normalize(MEAN, STD)]
    composed: Transform = v2.Compose(steps)
    return composed


def _crop_and_augment(request: Request, library: Any) -> list[Any]:
    size = request.image_size
    if not request.train:
        return [library.Resize(eval_short_side(size)), library.CenterCrop(size)]
    crop = library.RandomResizedCrop(size, CROP_SCALE, CROP_RATIO)
    steps = RECIPES[request.augment].steps
    augmentations = [getattr(library, name)(**arguments) for name, arguments in steps.items()]
    return [crop, library.RandomHorizontalFlip(), *augmentations]


def _timm_arguments(request: Request) -> dict[str, Any]:
    """Give the arguments of timm's `create_transform`, or none if the transform is not timm's."""
    recipe = RECIPES[request.augment]
    if not request.train or not recipe.timm_arguments:
        return {}
    return {"input_size": request.image_size, "is_training": True, **recipe.timm_arguments}


def _timm_transform(request: Request) -> Transform:
    from timm.data.transforms_factory import create_transform

    if request.uint8:
        raise LoadbenchError(
            f"the {request.augment} recipe erases after normalising, so it cannot give uint8. "
            "Normalise in the workers."
        )
    transform: Transform = create_transform(**_timm_arguments(request))
    return transform


def transform_imports(request: Request) -> str:
    """Write the lines that `transform_code` needs, beside the import of `T`."""
    if _timm_arguments(request):
        return "from timm.data import create_transform\n"
    return ""


def transform_code(request: Request, tensors: bool = False) -> str:
    """Write the training transform for `Stream.code`. `T` is torchvision's transforms, or v2."""
    timm_keywords = _keywords(_timm_arguments(request))
    if timm_keywords:
        code = f"transform = create_transform(\n{one_per_line(timm_keywords)})"
        if tensors:
            code += "\ntransform = T.Compose([T.ToPILImage(), transform])"
        return code
    steps = [f"T.RandomResizedCrop({request.image_size})", "T.RandomHorizontalFlip()"]
    for name, arguments in RECIPES[request.augment].steps.items():
        steps.append(f"T.{name}({', '.join(_keywords(arguments))})")
    if not request.uint8:
        if tensors:
            steps.append("T.ToDtype(torch.float32, scale=True)")
        else:
            steps.append("T.ToTensor()")
        steps.append(f"T.Normalize({MEAN}, {STD})")
    elif not tensors:
        steps.append("T.PILToTensor()")
    return f"transform = T.Compose([\n{one_per_line(steps)}])"


def _keywords(arguments: Mapping[str, Any]) -> list[str]:
    return [f"{key}={value!r}" for key, value in arguments.items()]


def one_per_line(arguments: Iterable[str]) -> str:
    """Write a call's arguments, each indented on a line of its own."""
    return "".join(f"    {argument},\n" for argument in arguments)
