import io
import re
import zlib

import numpy as np
import pytest
from PIL import Image

from loadbench.backend import EncodedImage, ImageFiles, LoadbenchError
from loadbench.data import images, jpeg, suffixes
from loadbench.data.listing import Skipped, list_folder
from loadbench.planning.subset import check_files
from loadbench.schema.manifest import ShardSettings
from loadbench.shard.encode import stored_jpeg
from loadbench_backends.turbo.engine import Engine
from odd_pictures import (
    END,
    PICTURE,
    banded_tiff,
    deep_colour_png,
    forgiven_jpegs,
    png_chunk,
    segment,
    with_scans,
)
from pictures import difference, encode, tree, write

WHOLE = encode(PICTURE)
PROGRESSIVE = encode(PICTURE, progressive=True)
PNG = encode(PICTURE, "PNG")
PNG_HEAD_BYTES = 33
VAST_TEXT = png_chunk(b"zTXt", b"note\0\0" + zlib.compress(bytes(3 << 20)))
NAN = float("nan")


@pytest.fixture(autouse=True)
def no_warning_given_yet(monkeypatch):
    monkeypatch.setattr(images, "_warnings_given", set())


def by_turbo(data, native=True):
    out = np.zeros((1, 32, 32, 3), np.uint8)
    Engine(32, native=native).load([data], None, out, lambda position: "cat.jpg")
    return out[0]


def by_shard(data):
    stored, _ = stored_jpeg(data, ShardSettings(), "cat.jpg")
    return stored


def checked(root, contents):
    for name, data in contents.items():
        write(root / name, data)
    result = check_files(ImageFiles.pack(root, ["a"], [(name, 0) for name in contents]))
    return [result.usable.name(index) for index in range(len(result.usable))]


@pytest.mark.parametrize(
    ("dtype", "values", "levels", "is_stretched"),
    [
        ("u2", [0, 257, 32896, 65535], [0, 1, 128, 255], False),
        ("u2", [0, 1028, 2056, 4112], [0, 4, 8, 16], False),
        ("u2", [0, 819, 1638, 4095], [0, 51, 102, 255], True),
        ("u2", [100, 200, 300, 500], [51, 102, 153, 255], True),
        ("u2", [0, 0, 0, 0], [0, 0, 0, 0], False),
        ("i4", [-1000, 0, 1000, 4000], [0, 51, 102, 255], True),
        ("i4", [0, 200_000, 400_000, 10**6], [0, 51, 102, 255], True),
        ("f4", [0, 0.2, 0.4, 0.8], [0, 51, 102, 204], False),
        ("f4", [0, 20, 100, 200], [0, 20, 100, 200], False),
        ("f4", [0, 0.002, 0.004, 0.01], [0, 51, 102, 255], True),
        ("f4", [0, 0.21, 0.42, 1.05], [0, 51, 102, 255], True),
        ("f4", [-1, -0.6, 0.2, 1], [0, 51, 153, 255], True),
        ("f4", [-50, -40, -30, -10], [0, 51, 102, 204], True),
        ("f4", [NAN, -3.4e38, float("inf"), 0.8], [0, 0, 0, 204], False),
    ],
)
def test_grey_levels_follow_the_rule_in_turbo_and_shard(
    dtype, values, levels, is_stretched, caplog
):
    def stripes(row, dtype):
        return Image.fromarray(np.tile(np.array(row, dtype).repeat(8), (32, 1)))

    data = encode(stripes(values, dtype), "TIFF")
    expected = stripes(levels, "u1").convert("RGB")
    assert difference(Image.open(io.BytesIO(by_shard(data))), expected) < 0.1
    assert difference(by_turbo(data), by_turbo(np.asarray(expected))) == 0
    assert caplog.text.count("cat.jpg has grey values") == is_stretched


@pytest.mark.parametrize(("value", "level"), [(2048, 8), (40_000, 156)])
def test_dim_16_bit_colour_is_not_black_in_silence(value, level, caplog):
    pixels = EncodedImage(deep_colour_png(np.full((4, 4, 3), value)), "cat.png").decode()
    assert (pixels == level).all()
    assert ("cat.png has 16-bit channels" in caplog.text) == (level < 16)


@pytest.mark.parametrize("name", forgiven_jpegs())
def test_a_forgiven_jpeg_is_read_and_re_encoded_but_not_swept(name, tmp_path):
    data = forgiven_jpegs()[name]
    stored = by_shard(data)
    assert images.inspect_image(stored, thorough=True).oddity is None
    assert difference(Image.open(io.BytesIO(stored)), PICTURE) < 1
    for native in (True, False):
        assert difference(by_turbo(data, native), by_turbo(np.asarray(PICTURE))) < 1
    assert checked(tmp_path, {"a.jpg": data, "b.jpg": data, "c.jpg": WHOLE}) == ["c.jpg"]


@pytest.mark.parametrize(
    "data",
    [
        WHOLE + b"\xff\xda\xff\xc4" * 500,
        PROGRESSIVE + with_scans(500),
        WHOLE[:-2] + segment(0xFE, b"a comment") + END,
        WHOLE[:2] + b"\xff\xff" + WHOLE[2:],
        WHOLE[:2] + segment(0xE1, with_scans(500)) + WHOLE[2:],
        encode(PICTURE, restart_marker_rows=1),
        with_scans(jpeg.MAX_SCANS),
    ],
    ids=["trailer", "second picture", "comment", "padding", "thumbnail", "restarts", "most scans"],
)
def test_a_sound_jpeg_is_copied_whatever_else_it_holds(data):
    assert by_shard(data) is data
    assert difference(by_turbo(data), by_turbo(data, native=False)) < 1


@pytest.mark.parametrize("at", [PNG_HEAD_BYTES, -12], ids=["before the pixels", "after them"])
def test_a_png_with_vast_metadata_is_read_but_not_given_to_stock(at, tmp_path):
    data = PNG[:at] + VAST_TEXT + PNG[at:]
    assert difference(EncodedImage(data).decode(), PICTURE) == 0
    assert checked(tmp_path, {"a.png": data, "b.png": PNG}) == ["b.png"]
    with pytest.raises(LoadbenchError, match=r"a\.png: PNG that Pillow refuses.*loadbench shard"):
        checked(tmp_path, {"a.png": data})


def test_a_sweep_keeps_the_files_that_most_backends_read_if_they_are_half(tmp_path):
    gif = encode(PICTURE, "GIF")
    assert checked(tmp_path, {"a.jpg": WHOLE, "b.png": PNG}) == ["a.jpg"]
    assert checked(tmp_path, {"a.png": PNG, "b.gif": gif}) == ["a.png"]
    assert len(checked(tmp_path, {"a.png": PNG, "b.gif": gif, "c.gif": gif})) == 3


CAUSES = {
    r"TIFF of a kind that is not read \(bands: 13, bits in each: 16\)": banded_tiff(13, 16),
    r"TIFF of a kind that is not read \(bands: 3, bits in each: 64\)": banded_tiff(3, 64),
    "a HEIC image": b"\0\0\0\x18ftypheic" + bytes(40),
    "a Git LFS pointer": b"version https://git-lfs.example/spec/v1\nsize 9\n",
    "Pillow says: image file is truncated": PNG[: len(PNG) // 2],
    "its header cannot be read": PNG[:20] + b"?" + PNG[21:],
    "no quantisation table": WHOLE.replace(b"\xff\xdb", b"\xff\xfe"),
    "marker that is out of place": WHOLE[:2] + segment(0xF1, b"?") + WHOLE[2:],
    "pixel data is corrupt": WHOLE[:-900] + b"\xff\x55" + WHOLE[-898:],
    "^truncated": PROGRESSIVE[: PROGRESSIVE.rindex(b"\xff\xc4")],
    "^truncated$": WHOLE[:-900] + b"\0\0\0\x14ftypisom\xff\x33" + END + b"moov",
}


@pytest.mark.parametrize("cause", CAUSES)
def test_an_unreadable_file_is_skipped_for_its_real_reason(cause, caplog):
    with pytest.raises(images.BadImage, match=cause):
        by_shard(CAUSES[cause])
    assert not caplog.text


@pytest.mark.parametrize("trailer", [END, b""], ids=["whole", "without an end"])
def test_one_scan_too_many_is_refused_on_every_path(trailer, tmp_path):
    data = with_scans(jpeg.MAX_SCANS + 1)[:-2] + trailer
    for native in (True, False):
        with pytest.raises(LoadbenchError, match=r"cat\.jpg is over the limit of 100 scans"):
            by_turbo(data, native)
    for read in (by_shard, images.decode_image):
        with pytest.raises(images.BadImage, match="over the limit of 100 scans"):
            read(data)
    assert checked(tmp_path, {"a.jpg": data, "b.jpg": WHOLE}) == ["b.jpg"]


def test_every_picture_suffix_of_pillows_is_read_or_counted_as_an_image():
    not_pictures = {"BUFR", "GRIB", "HDF5", "MPEG"}
    pictures = {
        suffix
        for suffix, kind in Image.registered_extensions().items()
        if kind in Image.OPEN and kind not in not_pictures
    }
    assert pictures <= {*suffixes.EXTENSIONS, *suffixes.UNREAD_EXTENSIONS}
    assert not set(suffixes.EXTENSIONS) & set(suffixes.UNREAD_EXTENSIONS)


def test_skipped_images_are_counted_apart_from_other_files(tmp_path):
    listing = list_folder(tree(tmp_path, "a.JFIF", "b.gif", "c.HEIC", "d.psd", "e.txt"))
    assert listing.images == ["a.JFIF", "b.gif"]
    skipped = Skipped()
    skipped.add_leftovers(listing)
    notes = " ".join(skipped.notes(tmp_path))
    assert re.search(r"images of a kind that is not read in \S+: 2, such as c\.HEIC", notes)
    assert re.search(r"files that are not images in \S+: 1, such as e\.txt", notes)
