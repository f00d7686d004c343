"""Shards that other tools wrote."""

import json
import os

import pytest

from loadbench.backend import registry
from loadbench.data.protocol import Fields
from loadbench.util.errors import UsageError
from loading import epoch, load_split
from pictures import encode, identify, numbered, tar_members, write_tar

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


def samples(name, data, **settings):
    batches = epoch(name, data, train=False, **settings)
    found = [
        (painted, label)
        for images, labels in batches
        for painted, label in zip(identify(images), labels.tolist(), strict=True)
    ]
    assert all(painted[1] == label for painted, label in found)
    return sorted(number for (number, _), _ in found)


@pytest.fixture
def tars(tmp_path):
    for shard, numbers in enumerate([range(7), range(7, 8), range(8, 20)]):
        write_tar(tmp_path / f"part-{shard:02}.tar", tar_members(numbers))
    return tmp_path


@pytest.mark.parametrize("name", ["webdataset", "dali"])
@pytest.mark.parametrize(
    ("image", "label"), [("jpeg", "cls"), ("png", "json"), ("webp", "cls"), ("JPEG", "label")]
)
def test_fields_are_detected(tmp_path, name, image, label):
    write_tar(tmp_path / "a.tar", tar_members(range(14), image, label, classes=12))
    assert samples(name, load_split(tmp_path, "webdataset"), workers=2) == list(range(14))


def test_fields_can_be_named_and_are_listed_when_none_fits(tmp_path):
    write_tar(tmp_path / "a.tar", tar_members(range(4), "rgb.jpg", "target.txt"))
    with pytest.raises(UsageError, match=r"Its fields are rgb\.jpg, target\.txt"):
        load_split(tmp_path, "webdataset")
    data = load_split(tmp_path, "webdataset", fields=Fields("rgb.jpg", "target.txt"))
    assert samples("webdataset", data) == [0, 1, 2, 3]


def test_gzip_is_read_by_webdataset_and_refused_by_an_indexed_reader(tmp_path):
    write_tar(tmp_path / "a.tar", tar_members(range(9)), "w:gz")
    data = load_split(tmp_path, "webdataset")
    assert samples("webdataset", data, workers=2) == list(range(9))
    assert "compressed" in registry.get("dali").problem(data, {}).reason


def test_indexes_go_to_the_cache_and_follow_the_shard(tars):
    before = sorted(os.listdir(tars))
    assert samples("dali", load_split(tars, "webdataset")) == list(range(20))
    write_tar(tars / "part-01.tar", tar_members([7, 20, 21]))
    assert samples("dali", load_split(tars, "webdataset")) == list(range(22))
    assert sorted(os.listdir(tars)) == before


@pytest.fixture(scope="module")
def tfds_root(tmp_path_factory):
    """A dataset that TFDS itself prepared, laid out as its ImageNet is."""
    registry.get("tfds").load()
    import io

    import tensorflow_datasets as tfds

    features = {
        "image": tfds.features.Image(encoding_format="jpeg"),
        "label": tfds.features.ClassLabel(names=list("abcde")),
        "file_name": tfds.features.Text(),
    }

    def examples(numbers):
        for n in numbers:
            yield (
                n,
                {
                    "image": io.BytesIO(encode(numbered(n, n % 5))),
                    "label": n % 5,
                    "file_name": f"{n}",
                },
            )

    root = tmp_path_factory.mktemp("tensorflow_datasets")
    tfds.dataset_builders.store_as_tfds_dataset(
        name="imagenet2012",
        version="5.1.0",
        features=tfds.features.FeaturesDict(features),
        split_datasets={
            "train": list(examples(range(20))),
            "validation": list(examples(range(20, 25))),
        },
        data_dir=root,
        download_config=tfds.download.DownloadConfig(num_shards=2, try_download_gcs=False),
    )
    return root


@pytest.mark.parametrize("level", ["", "imagenet2012", "imagenet2012/5.1.0"])
@pytest.mark.parametrize("name", ["tfds", "dali"])
def test_a_tfds_dataset_is_read_from_any_level(tfds_root, name, level):
    data = load_split(tfds_root / level, "tfds", "validation")
    assert (data.classes, samples(name, data)) == (tuple("abcde"), list(range(20, 25)))


def test_tfds_metadata_that_is_missing_or_foreign_is_explained(tfds_root, tmp_path):
    for path in (tfds_root / "imagenet2012/5.1.0").iterdir():
        if path.name != "features.json":
            (tmp_path / path.name).write_bytes(path.read_bytes())
    notes = []
    assert samples("tfds", load_split(tmp_path, "tfds", notify=notes.append)) == list(range(20))
    assert "no features.json" in notes[0]
    info = json.loads((tmp_path / "dataset_info.json").read_text())
    (tmp_path / "dataset_info.json").write_text(json.dumps(info | {"fileFormat": "array_record"}))
    with pytest.raises(UsageError, match="stored as array_record"):
        load_split(tmp_path, "tfds")


@pytest.mark.parametrize("name", ["tfds", "dali"])
def test_older_imagenet_records_count_from_one(tmp_path, name):
    registry.get("tfds").load()
    import tensorflow as tf

    with tf.io.TFRecordWriter(str(tmp_path / "train-00000-of-00001")) as writer:
        for number in range(10):
            example = tf.train.Example()
            features = example.features.feature
            features["image/encoded"].bytes_list.value.append(encode(numbered(number, number % 5)))
            features["image/class/label"].int64_list.value.append(number % 5 + 1)
            features["image/object/bbox/xmin"].float_list.value.append(0.5)
            writer.write(example.SerializeToString())
    assert samples(name, load_split(tmp_path, "tfds")) == list(range(10))
    assert load_split(tmp_path, "tfds", fields=Fields(label="image/class/label")).first_label == 0
