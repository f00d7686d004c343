"""The names and flags of every release are still there. New ones may be added."""

import pytest

import loadbench
from release.pinned import RELEASES, differences, read_json
from release.surface import NEED_TORCH, changes_to_name, commands_in, flags_in, public_names


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name)
def surface(request):
    return read_json(request.param / "surface.json")


def test_the_first_release_is_found():
    assert "fa3bf83" in [folder.name for folder in RELEASES]


def test_names_are_still_exported(surface):
    assert surface["names"].keys() - set(public_names()) == set()
    assert isinstance(loadbench.__version__, str)


def test_signatures_fields_and_constants_are_kept(surface):
    changes = []
    for name in surface["names"].keys() - NEED_TORCH:
        changes += [f"{name}: {each}" for each in changes_to_name(name, surface["names"][name])]
    assert changes == []


def test_commands_are_still_listed(surface, cli):
    out, _ = cli("--help")
    assert surface["flags"].keys() - set(commands_in(out)) == {""}


def test_flags_and_their_choices_are_kept(surface, cli):
    flags = {}
    for command in surface["flags"]:
        out, _ = cli(*command.split(), "--help")
        flags[command] = flags_in(out)
    assert differences(surface["flags"], flags) == []


@pytest.mark.parametrize("kind", ["pytorchjob", "trainjob", "slurm"])
def test_kinds_of_manifest_are_kept(cli, kind):
    out, _ = cli("manifest", kind)
    assert "loadbench" in out
