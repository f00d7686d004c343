"""The work that every backend does, so that their rates can be compared."""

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
