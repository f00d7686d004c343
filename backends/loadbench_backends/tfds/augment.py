"""torchvision's crops, in TensorFlow operations."""

import math
from typing import Any

import tensorflow as tf

from loadbench.backend import CROP_RATIO, CROP_SCALE, MEAN, STD, Request, eval_short_side

Tensor = Any
_ATTEMPTS = 10
DRAWS = 2 * _ATTEMPTS + 3
"""Uniform numbers that one image uses: an area and a ratio for each attempt, a place and a flip."""


def shapes_and_places(uniform: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Turn many images' draws at once into attempts, which leaves few operations per image.

    An attempt is a height and a width, as multiples of the square root of the image's area.
    """
    area = CROP_SCALE[0] + (CROP_SCALE[1] - CROP_SCALE[0]) * uniform[:, :_ATTEMPTS]
    low, high = map(math.log, CROP_RATIO)
    ratio = tf.exp(low + (high - low) * uniform[:, _ATTEMPTS : 2 * _ATTEMPTS])
    attempts = tf.sqrt(tf.stack([area / ratio, area * ratio], axis=-1))
    return attempts, uniform[:, -3:-1], uniform[:, -1] < 0.5


def crop_window(size: Tensor, attempts: Tensor, place: Tensor) -> Tensor:
    """RandomResizedCrop's top, left, height and width, for an image's height and width.

    `tf.image.sample_distorted_bounding_box` would give smaller crops, and so lighter work.
    """
    size = tf.cast(size, tf.float32)
    tried = tf.round(attempts * tf.sqrt(tf.reduce_prod(size)))
    fits = tf.reduce_all((tried <= size) & (tried >= 1), axis=1)
    found = tf.reduce_any(fits)
    widest = tf.round(tf.reverse(size, [0]) * [1 / CROP_RATIO[0], CROP_RATIO[1]])
    shape = tf.where(found, tf.gather(tried, tf.argmax(fits)), tf.minimum(size, widest))
    slack = size - shape
    corner = tf.where(found, tf.minimum(place * (slack + 1), slack), slack / 2)
    return tf.cast(tf.concat([corner, shape], 0), tf.int32)


def decode_crop(encoded: Tensor, attempts: Tensor, place: Tensor) -> Tensor:
    """Decode only the crop. The fused operation takes JPEG alone."""

    def fused() -> Tensor:
        window = crop_window(tf.io.extract_jpeg_shape(encoded)[:2], attempts, place)
        return tf.io.decode_and_crop_jpeg(encoded, window, channels=3)

    def whole() -> Tensor:
        image = tf.io.decode_image(encoded, channels=3, expand_animations=False)
        top, left, height, width = tf.unstack(crop_window(tf.shape(image)[:2], attempts, place))
        return image[top : top + height, left : left + width]

    return tf.cond(tf.io.is_jpeg(encoded), fused, whole)


def resize_and_flip(crop: Tensor, flip: Tensor, request: Request) -> Tensor:
    image = _finish(_resize(crop, [request.image_size] * 2, request), request)
    return tf.cond(flip, lambda: tf.reverse(image, [1]), lambda: image)


def evaluation_image(encoded: Tensor, request: Request) -> Tensor:
    image = tf.cond(
        tf.io.is_jpeg(encoded),
        # TensorFlow's default is the fast, less exact inverse DCT; Pillow uses the exact one.
        lambda: tf.io.decode_jpeg(encoded, channels=3, dct_method="INTEGER_ACCURATE"),
        lambda: tf.io.decode_image(encoded, channels=3, expand_animations=False),
    )
    size, side = tf.shape(image)[:2], request.image_size
    resized = size * eval_short_side(side) // tf.reduce_min(size)
    top, left = tf.unstack(tf.cast(tf.round((resized - side) / 2), tf.int32))
    centre = _resize(image, resized, request)[top : top + side, left : left + side]
    return _finish(tf.ensure_shape(centre, [side, side, 3]), request)


def _resize(image: Tensor, size: Tensor, request: Request) -> Tensor:
    return tf.image.resize(image, size, antialias=bool(request.options["antialias"]))


def _finish(image: Tensor, request: Request) -> Tensor:
    if request.uint8:
        return tf.cast(image + 0.5, tf.uint8)  # Bilinear weights keep it within 0 to 255.
    # Whole rows of constants vectorise; broadcasting three channels does not.
    side = request.image_size
    scale = tf.constant([[1 / (255 * std) for std in STD]] * side)
    shift = tf.constant([[mean / std for mean, std in zip(MEAN, STD, strict=True)]] * side)
    return image * scale - shift
