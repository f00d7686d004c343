import codecs
import os

import pytest

from loadbench.util.errors import LoadbenchError
from loadbench.util.files import LOCK_FILE, locked, read_user_text, replacing, write_text

WESTERN = "café/œuf.jpg,crème brûlée – 5 €\nniño.jpg,größe\n"
ANY_SCRIPT = WESTERN + "猫.jpg,кошка 🐈\n"


@pytest.mark.parametrize(
    ("mark", "encoding", "text"),
    [
        (b"", "utf-8", ANY_SCRIPT),
        (codecs.BOM_UTF8, "utf-8", ANY_SCRIPT),
        (codecs.BOM_UTF16_LE, "utf-16-le", ANY_SCRIPT),
        (codecs.BOM_UTF16_BE, "utf-16-be", ANY_SCRIPT),
        (b"", "cp1252", WESTERN),
        (b"", "cp1252", "é"),
        (codecs.BOM_UTF16_LE, "utf-16-le", "a"),
        (codecs.BOM_UTF16_BE, "utf-16-be", "a"),
        (b"", "utf-8", "<b>&amp;</b> é"),
        (b"", "utf-8", '<?xml version="1.0" encoding="koi8-r"?> é'),
        (b"", "utf-8", ""),
        (codecs.BOM_UTF8, "utf-8", ""),
    ],
    ids=ascii,
)
def test_a_users_file_opens_with_the_right_text(tmp_path, mark, encoding, text):
    path = tmp_path / "labels.csv"
    path.write_bytes(mark + text.encode(encoding))
    assert read_user_text(path) == text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_every_line_end_becomes_a_newline(tmp_path, encoding):
    path = tmp_path / "list.txt"
    path.write_bytes("a\r\nb\rc\n".encode(encoding))
    assert read_user_text(path) == "a\nb\nc\n"


def test_a_failed_write_leaves_the_old_content_and_no_draft(tmp_path):
    path = tmp_path / "results.json"
    write_text(path, "old")
    with pytest.raises(KeyboardInterrupt), replacing(path) as file:
        file.write(b"new")
        raise KeyboardInterrupt
    assert path.read_text() == "old"
    assert list(tmp_path.iterdir()) == [path]


def test_a_write_error_names_the_file_and_not_its_draft(tmp_path):
    path = tmp_path / "missing" / "results.json"
    with pytest.raises(FileNotFoundError) as raised:
        write_text(path, "text")
    assert raised.value.filename == str(path)


def test_undecodable_bytes_of_a_name_are_written_as_they_were(tmp_path):
    write_text(tmp_path / "names", "é" + b"\xff".decode(errors="surrogateescape"))
    assert (tmp_path / "names").read_bytes() == b"\xc3\xa9\xff"


@pytest.mark.needs("linux")
def test_a_lock_refuses_a_second_holder_until_it_is_released(tmp_path):
    with (
        locked(tmp_path, wait=False),
        pytest.raises(LoadbenchError, match="another run"),
        locked(tmp_path, wait=False),
    ):
        pass
    with locked(tmp_path, wait=False):
        pass
    assert not list(tmp_path.iterdir())


@pytest.mark.needs("linux")
@pytest.mark.parametrize(("umask", "mode"), [(0o022, 0o644), (0o002, 0o664), (0o077, 0o600)])
def test_a_written_file_follows_the_umask(tmp_path, umask, mode):
    before = os.umask(umask)
    try:
        write_text(tmp_path / "results.json", "text")
    finally:
        os.umask(before)
    assert (tmp_path / "results.json").stat().st_mode & 0o777 == mode


def test_two_writers_with_one_process_id_do_not_share_a_draft(tmp_path):
    path = tmp_path / "results.json"
    with replacing(path) as slow:
        slow.write(b"slow")
        write_text(path, "the quick one")
        assert path.read_text() == "the quick one"
    assert path.read_text() == "slow"


def test_locking_a_folder_clears_what_a_killed_run_left_and_nothing_else(tmp_path):
    (tmp_path / LOCK_FILE).touch()
    for name in (".loadbench-old.tmp", ".mine.tmp"):
        (tmp_path / name).mkdir()
        os.utime(tmp_path / name, (1, 1))
    with replacing(tmp_path / "report.html"), locked(tmp_path, wait=False):
        pass
    assert sorted(os.listdir(tmp_path)) == [".mine.tmp", "report.html"]
