"""Reading and writing `results.json`."""

import json

import pytest

from loadbench.schema.results import RESULTS_FILE, load, save
from loadbench.schema.trial import Pipeline
from simulation import STOCK, World

STREAMING = Pipeline(backend="streaming", options=(("readers", 8),))


def stored_with(folder, edit_candidate):
    """Save results, edit each candidate's JSON, and read the file again."""
    save(World(cpu_ms={STOCK: 4.0, STREAMING: 2.0}).results(), folder)
    file = folder / RESULTS_FILE
    stored = json.loads(file.read_text())
    for candidate in stored["plan"]["candidates"]:
        edit_candidate(candidate)
    file.write_text(json.dumps(stored))
    return load(folder)


def test_a_file_without_readers_knob_takes_the_knob_called_readers(tmp_path):
    results = stored_with(tmp_path, lambda candidate: candidate.pop("readers_knob"))
    assert [candidate.readers_knob for candidate in results.plan.candidates] == [None, "readers"]


@pytest.mark.parametrize("knob", [None, "connections"])
def test_a_stored_readers_knob_is_kept(tmp_path, knob):
    results = stored_with(tmp_path, lambda candidate: candidate.update(readers_knob=knob))
    assert results.plan.candidate(STREAMING).readers_knob == knob


def test_saved_results_are_read_back_unchanged(tmp_path):
    results = World(cores=2, noise=0.02).sweep()
    save(results, tmp_path)
    assert load(tmp_path) == results
