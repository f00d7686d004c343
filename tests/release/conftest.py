import pytest

from release.pinned import RELEASES, working_copy


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name)
def release(request, tmp_path):
    """A copy of one release's files, which a test may change."""
    return working_copy(request.param, tmp_path.resolve() / "release")
