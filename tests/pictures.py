"""Small datasets whose every image says, in its pixels, which sample it is."""

import io
import tarfile

import numpy as np
from PIL import Image

STEP = 16


def encode(image, kind="JPEG", **options):
    out = io.BytesIO()
    image.save(out, kind, **options)
    return out.getvalue()


def numbered(number, label, size=(48, 40)):
    """A flat colour that survives JPEG, cropping and resizing."""
    colour = (number % 16, number // 16, label)
    return Image.new("RGB", size, tuple(STEP * level + STEP // 2 for level in colour))


def identify(images):
    """The (number, label) painted on each uint8 image of a batch."""
    levels = (images.float().mean((2, 3)) // STEP).long().tolist()
    return [(low + 16 * high, label) for low, high, label in levels]


def textured(seed=0, size=(96, 64)):
    """Smooth detail, so that a wrong crop, flip or filter shows."""
    coarse = np.random.default_rng(seed).integers(0, 256, (size[1] // 6 + 2, size[0] // 6 + 2, 3))
    return Image.fromarray(coarse.astype(np.uint8)).resize(size, Image.Resampling.BICUBIC)


def write(path, data=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    if data is None:
        data = encode(textured(size=(16, 12)))
    path.write_bytes(data)
    return path


def tree(root, *names):
    for name in names:
        write(root / name)
    return root


def contents(root):
    """Read every file below a folder, by its relative path."""
    files = [path for path in root.rglob("*") if path.is_file()]
    return {str(path.relative_to(root)): path.read_bytes() for path in files}


def numbered_folder(root, samples=50, classes=5):
    for number in range(samples):
        label = number % classes
        picture = numbered(number, label, (40 + number % 7 * 4, 40))
        write(root / f"class{label}" / f"{number:03}.jpg", encode(picture, quality=95))
    return root


def write_tar(path, members, mode="w"):
    path.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, mode) as tar:
        for name, data in members:
            info = tarfile.TarInfo(name)
            info.size = len(data)
            tar.addfile(info, io.BytesIO(data))
    return path


def tar_members(numbers, image="jpg", label="cls", classes=5):
    for number in numbers:
        kind = {"png": "PNG", "webp": "WEBP"}.get(image, "JPEG")
        value = number % classes
        yield f"s{number}.{image}", encode(numbered(number, value), kind, quality=95)
        text = f'{{"label": {value}, "id": "{number}"}}' if label == "json" else str(value)
        yield f"s{number}.{label}", text.encode()


def odd_images():
    """Files that some reader gets wrong, by name, each with the RGB that it should give."""
    base = textured(3)
    grey = base.convert("L")
    palette = base.quantize(64)
    deep = Image.fromarray(np.asarray(grey).astype(np.uint16) * 257)
    turned = Image.Exif()
    turned[0x0112] = 6
    return {
        "cmyk.jpg": (encode(base.convert("CMYK"), quality=100), base),
        "grey.jpg": (encode(grey, quality=100), grey.convert("RGB")),
        "progressive.jpg": (encode(base, progressive=True, quality=100, subsampling=0), base),
        "turned.jpg": (encode(base, exif=turned, quality=100, subsampling=0), base),
        "png.JPEG": (encode(base, "PNG"), base),
        "palette.png": (encode(palette, "PNG", transparency=0), palette.convert("RGB")),
        "alpha.png": (encode(base.convert("RGBA"), "PNG"), base),
        "deep.png": (encode(deep, "PNG"), grey.convert("RGB")),
    }


def bad_images():
    """Files that no reader can use, by name, each with its cause."""
    whole = encode(textured())
    size = whole.index(b"\xff\xc0") + 5
    return {
        "empty.jpg": (b"", "empty"),
        "cut.jpg": (whole[:-200], "truncated"),
        "page.jpg": (b"<html>Not found</html>", "not an image"),
        "vast.jpg": (
            whole[:size] + b"\x80\x00\x80\x00" + whole[size + 4 :],
            "over the limit of 170 megapixels",
        ),
    }


def difference(one, other):
    """The mean difference of two images, in levels of 255."""
    return np.abs(np.asarray(one, np.float32) - np.asarray(other, np.float32)).mean()
