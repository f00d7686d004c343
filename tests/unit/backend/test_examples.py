"""The examples in the contract's docstrings run, and print what they say."""

import doctest

import pytest

from loadbench.backend import contract, images, recipe, request, slices, stream
from loadbench.data import factory


@pytest.mark.parametrize("module", [contract, factory, images, recipe, request, slices, stream])
def test_the_examples_hold(module):
    outcome = doctest.testmod(module, verbose=False)
    assert outcome.attempted > 0
    assert outcome.failed == 0
