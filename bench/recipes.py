"""The training recipes that `speed_up` is measured on, as their users write them."""

from PIL import ImageOps
from torchvision import transforms as T

SIZE = 224
NORMALIZE = T.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))


def after_crop_and_flip(*steps, size=SIZE, last=()):
    start = [T.RandomResizedCrop(size), T.RandomHorizontalFlip()]
    return T.Compose([*start, *steps, T.ToTensor(), NORMALIZE, *last])


def deit(size=SIZE):
    from timm.data import create_transform

    return create_transform(
        size,
        is_training=True,
        interpolation="bicubic",
        auto_augment="rand-m9-mstd0.5-inc1",
        re_prob=0.25,
        re_mode="pixel",
    )


def trivial_augment():
    policy = T.TrivialAugmentWide(interpolation=T.InterpolationMode.BILINEAR)
    return after_crop_and_flip(policy, last=[T.RandomErasing(0.1)])


def color_jitter():
    return after_crop_and_flip(T.ColorJitter(0.4, 0.4, 0.4))


class TwoViews:
    def __init__(self, transform):
        self.transform = transform

    def __call__(self, image):
        return [self.transform(image), self.transform(image)]


def simclr():
    view = after_crop_and_flip(
        T.RandomApply([T.ColorJitter(0.8, 0.8, 0.8, 0.2)], p=0.8),
        T.RandomGrayscale(0.2),
        T.RandomApply([T.GaussianBlur(23)], p=0.5),
    )
    return TwoViews(view)


def stretch_contrast(image):
    """Stands for a step of the user's own."""
    return ImageOps.autocontrast(image, cutoff=1)


def unknown_step():
    return after_crop_and_flip(stretch_contrast)
