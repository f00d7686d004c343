import csv
import errno
import io
import os
import subprocess
import sys
import tarfile

import pytest
from PIL import Image

from command import loadbench
from loadbench.data import images
from loadbench.data.manifest import MANIFEST_FILE, read_manifest
from loadbench.schema.manifest import ShardSettings
from loadbench.shard.plan import shard_count
from loadbench.util.files import locked
from pictures import bad_images, difference, encode, numbered_folder, odd_images, textured, write

# Stops dead at the n-th rename, which is how every step of a conversion takes effect.
KILLED = """
import os, sys
from loadbench.cli import main
left = [int(sys.argv[1])]
def count(event, args):
    if event == "os.rename":
        left[0] -= 1
        left[0] or os.kill(os.getpid(), 9)
sys.addaudithook(count)
main(sys.argv[2:])
"""


def contents(root):
    return {str(p.relative_to(root)): p.read_bytes() for p in root.rglob("*") if p.is_file()}


def stored(out):
    """Each sample's JPEG, by its source path."""
    members = {}
    for path in out.glob("train-*.tar"):
        with tarfile.open(path) as tar:
            members |= {member.name: tar.extractfile(member).read() for member in tar}
    with (out / "index/train-sources.csv").open(errors="surrogateescape", newline="") as file:
        return {row["path"][2:]: members[f"{row['key']}.jpg"] for row in csv.DictReader(file)}


@pytest.fixture
def source(tmp_path):
    return numbered_folder(tmp_path / "photos", 32)


def test_by_default_bytes_are_copied_beside_the_source_and_shuffled(cli, source):
    write(source / "class0" / os.fsdecode(b"=caf\xe9, \n.jpg"))
    before = contents(source)
    out, _ = cli("shard", source)
    assert "33 images in 4 shards" in out
    samples = stored(source.with_name("photos-shards"))
    assert samples == before == contents(source)
    assert list(samples) != sorted(samples)


def test_the_bytes_depend_on_the_seed_and_not_on_the_workers(cli, source, tmp_path):
    for name, flags in {"a": ("--workers", 1), "b": ("--workers", 5), "c": ("--seed", 1)}.items():
        cli("shard", source, tmp_path / name, *flags)
    assert contents(tmp_path / "a") == contents(tmp_path / "b")
    assert list(stored(tmp_path / "a")) != list(stored(tmp_path / "c"))


@pytest.mark.parametrize(
    ("samples", "gigabytes", "readers", "shards"),
    [
        (1_281_167, 147, 64, 576),
        (50_000, 6.7, 64, 64),
        (50_000, 6.7, 24, 48),
        (250, 0.03, 64, 16),
        (3, 0, 64, 1),
    ],
)
def test_the_shard_count_suits_the_readers(samples, gigabytes, readers, shards):
    assert (
        shard_count(samples, int(gigabytes * 1e9), ShardSettings(total_workers=readers)) == shards
    )


def test_odd_files_become_plain_jpegs_with_the_right_pixels(cli, tmp_path):
    for name, (data, _) in odd_images().items():
        write(tmp_path / "source/a" / name, data)
    cli("shard", tmp_path / "source", tmp_path / "out")
    for path, data in stored(tmp_path / "out").items():
        image = Image.open(io.BytesIO(data))
        assert (image.format, image.mode) in (("JPEG", "RGB"), ("JPEG", "L"))
        assert difference(image.convert("RGB"), odd_images()[path[2:]][1]) < 1, path
    converted = read_manifest(tmp_path / "out").splits["train"].converted
    assert set(converted) == {
        f"a/{n}" for n in ("cmyk.jpg", "png.JPEG", "palette.png", "alpha.png", "deep.png")
    }


def test_bad_files_are_listed_and_skipped_unless_strict(cli, source, tmp_path):
    for name, (data, _) in bad_images().items():
        write(source / "class1" / name, data)
    _, err = cli("shard", source, tmp_path / "out", "--shards", 36)
    split = read_manifest(tmp_path / "out").splits["train"]
    assert split.skipped == {f"class1/{name}": cause for name, (_, cause) in bad_images().items()}
    assert split.shard_samples == (1,) * 32
    assert "Skipped class1/cut.jpg: truncated" in err
    assert "--strict" in cli("shard", source, tmp_path / "strict", "--strict", status=1)[1]


def test_many_bad_files_are_a_failure_and_mending_them_is_enough(cli, source, tmp_path):
    bad = [write(source / "class0" / f"bad{number}.jpg", b"") for number in range(11)]
    assert "files are bad" in cli("shard", source, tmp_path / "out", status=1)[1]
    for path in bad:
        path.unlink()
    cli("shard", source, tmp_path / "out")
    assert len(stored(tmp_path / "out")) == 32


def test_only_a_full_check_decodes(cli, source, tmp_path):
    write(source / "class0/x.jpg", encode(textured()).replace(b"\xff\xdb", b"\xff\xfe"))
    for check in ("quick", "full"):
        cli("shard", source, tmp_path / check, "--check", check)
    assert [len(stored(tmp_path / check)) for check in ("quick", "full")] == [33, 32]


def test_resizing_antialiases_and_never_enlarges(cli, tmp_path):
    stripes = Image.frombytes("L", (600, 300), b"\x00\xff\xff" * 60_000)
    write(tmp_path / "source/a/large.jpg", encode(stripes, quality=100))
    small = write(tmp_path / "source/a/small.jpg")
    cli("shard", tmp_path / "source", tmp_path / "out", "--short-side", 100)
    samples = stored(tmp_path / "out")
    large = Image.open(io.BytesIO(samples["a/large.jpg"])).convert("L")
    assert difference(large, Image.new("L", (200, 100), 170)) < 2
    assert samples["a/small.jpg"] == small.read_bytes()
    assert read_manifest(tmp_path / "out").lossy


@pytest.mark.parametrize("renames", [1, 4, 13, 25, 38, 42])
def test_a_killed_conversion_resumes_to_the_same_bytes(cli, source, tmp_path, renames):
    out = tmp_path / "out"
    cli("shard", source, tmp_path / "whole")
    killed = subprocess.run(
        [sys.executable, "-B", "-c", KILLED, str(renames), "shard", source, out], check=False
    )
    assert killed.returncode == -9
    assert not (out / MANIFEST_FILE).exists()
    assert "unfinished" in cli("run", out, status=2)[1]
    cli("shard", source, out)
    assert contents(out) == contents(tmp_path / "whole")


def test_a_write_that_fails_is_named_and_resumes(cli, source, tmp_path):
    import resource

    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (9000, 9000))

    done = loadbench("shard", source, tmp_path / "out", preexec_fn=limit_file_size, status=1)
    assert str(tmp_path / "out") in done.stderr
    for name in ("out", "whole"):
        cli("shard", source, tmp_path / name)
    assert contents(tmp_path / "out") == contents(tmp_path / "whole")


def test_what_could_lose_data_is_refused(cli, source, tmp_path):
    def refusal(out, *flags, status=2):
        return cli("shard", source, out, *flags, status=status)[1]

    out, other = tmp_path / "out", write(tmp_path / "other/mine.jpg").parent
    cli("shard", source, out)
    before = contents(tmp_path)
    assert "Already written" in cli("shard", source, out)[0]
    assert "already holds other files" in refusal(other)
    assert "inside the source" in refusal(source / "class0/shards")
    assert "inside the source" in refusal(source / "shards")
    assert "another value of --seed" in refusal(out, "--seed", 3)
    with locked(out, wait=False):
        assert "another run" in refusal(out, status=1)
    os.utime(source / "class0/000.jpg", (1, 1))
    assert "source has changed" in refusal(out)
    assert contents(tmp_path) == before


def test_verify_finds_one_flipped_byte_in_any_file(cli, source, tmp_path):
    out = tmp_path / "out"
    cli("shard", source, out, "--shards", 2)
    assert "match their checksums" in cli("shard", "--verify", out)[0]
    for name, data in contents(out).items():
        middle = len(data) // 2
        (out / name).write_bytes(data[:middle] + bytes([data[middle] ^ 1]) + data[middle + 1 :])
        assert name in "".join(cli("shard", "--verify", out, status=1))
        (out / name).write_bytes(data)


def test_a_dry_run_predicts_the_size_and_writes_nothing(cli, source, tmp_path):
    out, _ = cli("shard", source, tmp_path / "out", "--dry-run", "--short-side", 20)
    assert not (tmp_path / "out").exists()
    for phrase in ("32 images in 4 shards", "Free space", "levels in 255", "turbo loads these"):
        assert phrase in out
    cli("shard", source, tmp_path / "out", "--short-side", 20)
    predicted_kb = float(out.split("images: ")[1].split(" kB")[0])
    assert predicted_kb * 1000 == pytest.approx(
        sum(map(len, contents(tmp_path / "out").values())), rel=0.15
    )


def test_the_limit_on_bad_files_holds_for_each_split(cli, tmp_path):
    numbered_folder(tmp_path / "source/train", 250)
    for number in range(6):
        write(tmp_path / f"source/val/class0/{number}.jpg", b"" if number else None)
    assert "files are bad" in cli("shard", tmp_path / "source", status=1)[1]


def test_a_passing_read_error_stops_the_run_and_skips_nothing(cli, source, tmp_path, monkeypatch):
    def stale(path, *args, **options):
        raise OSError(errno.ESTALE, "Stale file handle", path)

    with monkeypatch.context() as patch:
        patch.setattr(images, "open", stale, raising=False)
        assert "Stale file handle" in cli("shard", source, tmp_path / "out", status=1)[1]
    cli("shard", source, tmp_path / "out")
    assert len(stored(tmp_path / "out")) == 32


def test_a_full_check_finds_corrupt_data_and_a_missing_end_marker_is_mended(cli, source, tmp_path):
    whole = encode(textured(size=(300, 200)))
    write(source / "class0/hollow.jpg", whole[: len(whole) // 2] + b"\xff\xd9")
    write(source / "class0/endless.jpg", whole[:-2] + bytes(64))
    cli("shard", source, tmp_path / "out", "--check", "full")
    split = read_manifest(tmp_path / "out").splits["train"]
    assert (list(split.skipped), list(split.converted)) == (
        ["class0/hollow.jpg"],
        ["class0/endless.jpg"],
    )
    assert (
        "--strict"
        in cli("shard", source, tmp_path / "out", "--check", "full", "--strict", status=1)[1]
    )
    next((tmp_path / "out").glob("*.tar")).unlink()
    assert "has gone" in cli("shard", source, tmp_path / "out", "--check", "full", status=1)[1]
