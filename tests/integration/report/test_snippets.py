"""Every generated snippet runs."""

import pickle
import shlex
from dataclasses import replace
from itertools import pairwise

import pytest
import torch

import loadbench
from loadbench.backend import registry
from loadbench.data.protocol import Fields
from loadbench.planning.pipelines import selecting_flags
from loadbench.planning.workload import Origin
from loadbench.report.document import advise
from loadbench.schema.trial import Pipeline
from loadbench.settings.reading import from_file
from loading import load_split, open_stream
from pictures import numbered_folder
from simulation import AMP, FAST, FP32, STOCK, World

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


def pipeline(backend, form="folder", normalize="device", **options):
    knobs = tuple(registry.resolve_options(backend, options).items())
    return Pipeline(backend=backend, format=form, normalize=normalize, options=knobs)


WINNERS = {
    "uint8": pipeline("imagefolder"),
    "torchvision": pipeline("imagefolder", decoder="torchvision"),
    "webdataset": pipeline("webdataset", "webdataset", "workers"),
    "tfds": pipeline("tfds", "tfds"),
    "turbo": pipeline("turbo", "webdataset", access="sequential"),
}


def advice_for(winner, root):
    """A scripted sweep that `winner` wins, joined to real data and the real backend's code."""
    config = {"data": [str(root)], "image_size": 16}
    rates = {FP32: 100.0, AMP: 300.0, FAST: 900.0}
    ceilings = {replace(compute, batch_size=8): rate for compute, rate in rates.items()}
    results = World(cpu_ms={STOCK: 9.0, winner: 1.0}, cores=2, ceilings=ceilings).sweep()
    workload = Origin(config["data"], Fields(), print).prepare(
        [winner.format], limit=99, seed=0, scratch=None
    )
    settings = {"batch_size": 8, "workers": 2, "uint8": winner.normalize == "device"}
    with open_stream(
        winner.backend, workload.splits[winner.format], dict(winner.options), **settings
    ) as stream:
        records = [
            r.model_copy(
                update={"measurement": r.measurement.model_copy(update={"code": stream.code})}
            )
            for r in results.records
        ]
    facts = {"flags": selecting_flags(winner), "in_timm": registry.get(winner.backend).in_timm}
    candidates = (results.plan.candidates[0], results.plan.candidates[1].model_copy(update=facts))
    plan = results.plan.model_copy(update={"candidates": candidates})
    config["batch_size"] = [8]
    return advise(
        results.model_copy(
            update={"data": workload.info, "records": records, "plan": plan, "config": config}
        )
    )


@pytest.mark.parametrize("name", WINNERS)
def test_snippets_train_a_model(name, cli, tmp_path):
    root = tmp_path / 'it\'s a "path" $(x)'
    numbered_folder(root / "train", 32)
    advice = advice_for(WINNERS[name], root)
    forms = advice.snippets
    if forms.prepare:
        cli(*shlex.split(forms.prepare)[1:])
    assert (forms.pytorch is None) == (name in ("tfds", "turbo"))
    assert "loadbench" not in (forms.pytorch or "").replace(str(tmp_path), "")
    layers = [torch.nn.Conv2d(3, 5, 3), torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten()]
    model, seen = torch.nn.Sequential(*layers), []
    model.register_forward_pre_hook(lambda module, inputs: seen.append(inputs[0]))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for code in filter(None, (forms.create_loader, forms.pytorch)):
        names = {}
        exec(code, names)
        before = model[0].weight.clone()
        seen.clear()
        names["train_epoch"](model, optimizer)
        assert sum(map(len, seen)) == 32
        assert all(
            -3 < images.min() < 0 and images.is_contiguous(memory_format=torch.channels_last)
            for images in seen
        )
        assert not torch.equal(before, model[0].weight)
    if forms.pytorch:
        assert pickle.dumps(names["loader"].dataset)

    names |= {
        "loadbench": loadbench,
        "model": model,
        "optimizer": optimizer,
        "images": seen[0],
        "labels": torch.zeros(8).long(),
    }
    for step in advice.recommendations:
        exec(step.code, names)
    assert names["loss"].requires_grad

    (tmp_path / "best.toml").write_text(forms.config)
    config = from_file(tmp_path / "best.toml").stored()
    assert config["data"] == [str(root)]
    assert config["amp"] == ["fp16"]
    assert config["workers"] == [advice.best.workers]
    assert len(config.get("set", {})) == (name in ("torchvision", "turbo"))

    if forms.timm:
        from timm.data import create_dataset

        words = shlex.split(forms.timm)
        given = dict(pairwise(words))
        dataset = create_dataset(
            given.get("--dataset", ""),
            given["--data-dir"],
            given.get("--train-split", "train"),
            batch_size=1,
        )
        assert len(dataset) == len(load_split(root, "folder"))
