import doctest

from loadbench.util import errors


def test_the_example_of_the_public_error_runs():
    outcome = doctest.testmod(errors)
    assert outcome.attempted > 0
    assert outcome.failed == 0
