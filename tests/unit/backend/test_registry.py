from types import SimpleNamespace

import numpy as np
import pytest

from loadbench.backend import Knob, registry
from loadbench.util.errors import UsageError

KNOBS = {
    "depth": Knob(help="", default=2),
    "tile": Knob(help="", default=8, choices=(8, 16)),
    "load": Knob(help="", default=0.5),
    "fast": Knob(help="", default=True),
    "filter": Knob(help="", default="Linear", choices=("Linear", "off")),
    "prefix": Knob(help="", default=""),
}


@pytest.fixture(autouse=True)
def toy_backend(monkeypatch):
    monkeypatch.setattr(registry, "get", lambda name: SimpleNamespace(knobs=KNOBS))


def test_every_knob_gets_its_default():
    expected = {"depth": 2, "tile": 8, "fast": True, "filter": "Linear", "prefix": ""}
    assert registry.resolve_options("toy", {}) == expected | {"load": 0.5}


@pytest.mark.parametrize(
    ("knob", "given", "expected"),
    [
        ("depth", " 12 ", 12),
        ("depth", np.int64(3), 3),
        ("depth", 4 * 10**9, 4 * 10**9),
        ("tile", "16", 16),
        ("load", " .75", 0.75),
        ("load", 0.3, 0.3),
        ("load", 1, 1.0),
        ("load", "0", 0.0),
        ("fast", "OFF", False),
        ("fast", 0, False),
        ("filter", "linear", "Linear"),
        ("filter", False, "off"),
        ("prefix", "Any Text", "Any Text"),
    ],
)
def test_typed_values_and_text_give_the_knobs_own_type(knob, given, expected):
    value = registry.resolve_options("toy", {knob: given})[knob]
    assert value == expected
    assert type(value) is type(expected)


@pytest.mark.parametrize(
    ("knob", "given", "message"),
    [
        ("depth", 0, "toy.depth is '0'. Give a whole number from 1"),
        ("depth", True, "toy.depth is 'on'. Give a whole number"),
        ("depth", 2.5, "toy.depth is '2.5'. Give a whole number"),
        ("load", 65, "toy.load is '65'. Give a number from 0 to 1"),
        ("load", "nan", "Give a number from 0 to 1"),
        ("load", -0.5, "Give a number from 0 to 1"),
        ("load", True, "Give a number from 0 to 1"),
        ("tile", 12, "Choose from: 8, 16"),
        ("fast", 2, "toy.fast is '2'. Give on or off"),
        ("filter", "linaer", "Did you mean 'linear'"),
        ("dept", 2, "Did you mean 'depth'"),
    ],
)
def test_a_bad_value_is_refused_with_the_fix(knob, given, message):
    with pytest.raises(UsageError, match=message):
        registry.resolve_options("toy", {knob: given})
