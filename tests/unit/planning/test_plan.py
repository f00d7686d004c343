import pytest

from loadbench.planning.computes import choose_target, current_compute
from loadbench.planning.pipelines import Choices, label
from loadbench.settings.config import current_settings
from loadbench.system.gpu import Devices
from loadbench.util.errors import LoadbenchError, UsageError

NO_GPU = Devices({"cpu": ()})
CUDA = Devices({"cpu": (), "cuda": ("fp16", "bf16")})
EVERY_FORMAT = {"folder", "webdataset", "tfds"}


def labels(target):
    return [compute.label() for compute in target.computes]


def test_without_a_gpu_a_v100_is_emulated_and_no_rate_is_invented():
    target = choose_target({}, True, NO_GPU)
    assert (target.emulation.name, target.emulation.by_default) == ("V100", True)
    assert [rate.images_per_s for rate in target.emulation.rates] == [369, 833, 1200]
    assert "No rate is published for 'fp32, channels_last', so that is left out." in target.notes
    assert target.pin_memory == [False]


def test_a_published_rate_drops_the_batch_size_and_amp_type():
    config = {"emulate": "RTX 4090", "batch_size": [32, 64], "amp": ["bf16", "fp16"]}
    target = choose_target(config, True, NO_GPU)
    assert [compute.label(batch=True) for compute in target.computes] == ["bf16, batch 32"]
    assert sum("level of demand" in note for note in target.notes) == 2


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"emulate": "a1000"}, "Did you mean 'a100'"),
        ({"emulate": "0"}, "above zero"),
        ({"model": "resnet18"}, "choose rtx3090"),
        ({"image_size": 128}, "for 224 pixels"),
        ({"compile": [True]}, "no rate for these settings"),
    ],
)
def test_what_cannot_be_emulated_is_refused(config, message):
    with pytest.raises(UsageError, match=message):
        choose_target(config, True, NO_GPU)


def test_a_gpu_sweeps_pinning_layout_and_its_amp_types():
    target = choose_target({}, True, CUDA)
    assert (target.device, target.emulation, target.pin_memory) == ("cuda", None, [True, False])
    assert len(labels(target)) == 6


def test_bf16_without_hardware_is_dropped_before_any_trial():
    target = choose_target({"device": "cpu", "amp": ["off", "bf16"]}, True, NO_GPU)
    assert labels(target) == ["fp32", "fp32, channels_last"]
    assert any("Dropped AMP bf16" in note for note in target.notes)


def test_a_named_backend_is_swept_beside_imagefolder():
    choices = Choices(
        {"backend": ["tfds"], "set": {"antialias": ["on", "off"]}}, True, EVERY_FORMAT, {"folder"}
    )
    assert [label(pipeline) for pipeline in choices.pipelines] == [
        "imagefolder (stock)",
        "imagefolder uint8",
        "imagefolder uint8 torchvision",
        "tfds",
        "tfds antialias=off",
    ]


def test_a_backend_without_its_format_is_skipped_unless_named():
    choices = Choices({}, True, {"tfds"}, {"tfds"})
    assert {"dali on tfds", "tfds"} <= {label(pipeline) for pipeline in choices.pipelines}
    assert any(note.startswith("Skipped webdataset: it reads tar shards") for note in choices.notes)
    with pytest.raises(LoadbenchError, match="webdataset cannot run"):
        Choices({"backend": ["webdataset"]}, True, {"tfds"}, {"tfds"})


def test_the_current_settings_join_the_sweep_as_a_baseline_only():
    current = current_settings("backend=webdataset, workers=8, AMP=bf16, prefetch-factor=4")
    choices = Choices({"backend": ["turbo"], "current": current}, True, EVERY_FORMAT, {"folder"})
    assert [label(each) for each in choices.reference] == ["webdataset prefetch_factor=4"]
    assert current_compute(current, choose_target({}, True, NO_GPU)).label() == "fp16"
    assert current_compute(current, choose_target({}, True, CUDA)).label() == "bf16"


def test_sequential_reading_is_tried_only_on_cold_data():
    warm, cold = (
        Choices({"backend": ["turbo"]}, True, {"tfds"}, {"tfds"}, cache)
        for cache in ("warm", "cold")
    )
    assert (len(warm.pipelines), label(cold.pipelines[1])) == (1, "turbo on tfds sequential")
