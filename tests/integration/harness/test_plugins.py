"""The suite's own rules: which tests may skip, and which may start a process."""

from pathlib import Path

import pytest

import needs

PLUGINS = """
import needs

pytest_plugins = ["needs", "unit_guard"]
needs.NEEDS["present"] = needs.Need(lambda: True, "unused", "Unused.")
needs.NEEDS["absent"] = needs.Need(lambda: False, "the tool is missing", "Install the tool.")
needs.has_gpu = lambda: False
"""

SKIPS = """
import pytest

@pytest.fixture
def tool():
    raise RuntimeError("a fixture ran without its tool")

@pytest.mark.needs("present")
def test_present(): pass

@pytest.mark.needs("present", "absent")
def test_absent(tool): pass

@pytest.mark.needs("absnet")
def test_misspelt(): pass

@pytest.mark.gpu
def test_gpu(): pass

@pytest.mark.skip(reason="by marker")
def test_marked(): pass

def test_called(): pytest.skip("by call")

@pytest.mark.xfail
def test_expected_failure(): assert False
"""

STARTS = """
import multiprocessing, os, subprocess, threading
import pytest

@pytest.fixture(scope="module")
def server():
    subprocess.run("true")

def test_subprocess(): subprocess.run("true")

def test_shell(): os.system("true")

def test_fork():
    if os.fork() == 0:
        os._exit(0)

def test_spawn(): multiprocessing.get_context("spawn").Process(target=int).start()

def test_fixture(server): pass

def test_thread(): threading.Thread(target=int).start()

def test_import(): import runs_a_program
"""


@pytest.fixture
def run(pytester, monkeypatch):
    """Run pytest on the given modules, with the two plugins and no others."""
    monkeypatch.setenv("PYTHONPATH", str(Path(needs.__file__).parent))
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    monkeypatch.delenv("CI", raising=False)
    pytester.makeconftest(PLUGINS)

    def run(modules):
        pytester.makepyfile(**modules)
        options = ["-v", "-rfEs", "--strict-markers", "--continue-on-collection-errors"]
        return pytester.runpytest_subprocess(*options)

    return run


SKIPPING_MODULES = {
    "test_skips": SKIPS,
    "test_module": "import pytest; pytest.importorskip('no_such_module')",
}


def test_a_missing_tool_skips_with_its_reason_and_remedy(run):
    result = run(SKIPPING_MODULES)
    result.assert_outcomes(passed=1, skipped=5, errors=1, xfailed=1)
    result.stdout.fnmatch_lines(["SKIPPED * the tool is missing. Install the tool."])
    result.stdout.fnmatch_lines(["unknown need 'absnet'. Choose from: chromium, *"])


def test_in_ci_only_missing_hardware_skips(run, monkeypatch):
    monkeypatch.setenv("CI", "true")
    result = run(SKIPPING_MODULES)
    result.assert_outcomes(passed=1, skipped=1, failed=1, errors=4, xfailed=1)
    result.stdout.fnmatch_lines(["*test_gpu SKIPPED*"])
    result.stdout.fnmatch_lines(["In CI, * the tool is missing. Install the tool."])


def test_a_unit_test_may_not_start_a_process(run):
    result = run(
        {
            "runs_a_program": "import subprocess; subprocess.run('true')",
            "tests/unit/test_unit": STARTS,
            "tests/with_processes/test_other": STARTS,
        }
    )
    result.assert_outcomes(passed=2 + 7, failed=4, errors=1)
    result.stdout.fnmatch_lines(["*may not start a process*Move it to tests/integration."])
    result.stdout.no_fnmatch_line("FAILED tests/with_processes/*")


def test_a_module_is_missing_if_its_package_is():
    assert needs.is_installed("json.decoder")
    assert not needs.is_installed("json.no_such_module")
    assert not needs.is_installed("no_such_package.module")
