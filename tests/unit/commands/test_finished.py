import pytest

from loadbench.commands.finished import conclude
from loadbench.commands.output import Output
from loadbench.util.errors import LoadbenchError
from simulation import World


def test_a_run_that_had_no_time_for_a_trial_says_so():
    finished = conclude(World().results(), Output())
    with pytest.raises(LoadbenchError, match="longer --budget"):
        finished.require_a_measurement()


def test_a_sweep_in_which_everything_failed_names_the_first_failure():
    finished = conclude(World(fails=lambda trial: "error").sweep(), Output())
    with pytest.raises(LoadbenchError, match=r"no setting could be measured\. .*: scripted"):
        finished.require_a_measurement()
