"""The work that every backend does, so that their rates can be compared."""

MEAN = (0.485, 0.456, 0.406)
STD = (0.229, 0.224, 0.225)

# torchvision's RandomResizedCrop: the share of the image's area, and the aspect ratio.
CROP_SCALE = (0.08, 1.0)
CROP_RATIO = (3 / 4, 4 / 3)

# Encoded samples that one rank's shuffle buffers hold in all. Shards are shuffled when they are
# written, so this only has to vary the batches between epochs.
SHUFFLE_SAMPLES = 1024


def eval_short_side(image_size: int) -> int:
    """The short side to resize to before the centre crop: 256 for 224."""
    return round(image_size * 256 / 224)
