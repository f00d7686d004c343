import pytest

from loadbench.util.formatting import count, duration, figure, flag_value, printable, size


@pytest.mark.parametrize(
    ("write", "value", "expected"),
    [
        (flag_value, True, "on"),
        (flag_value, False, "off"),
        (flag_value, 1, "1"),
        (flag_value, 0, "0"),
        (figure, 0, "0"),
        (figure, 1234.5, "1,230"),
        (figure, -12.345, "-12.3"),
        (figure, 0.012345, "0.0123"),
        (duration, 0.25, "0.25 s"),
        (duration, 99, "99 s"),
        (duration, 150, "2.5 min"),
        (duration, 9000, "2.5 h"),
        (size, 0, "0 B"),
        (size, 1500, "1.5 kB"),
        (size, 140e9, "140 GB"),
        (size, 2e15, "2,000 TB"),
        (printable, "é \\ 猫\n", "é \\ 猫\n"),
        (printable, "\x1b[2J\t\udcff", r"\x1b[2J\t\udcff"),
    ],
    ids=lambda value: getattr(value, "__name__", ascii(value)),
)
def test_values_are_written_for_people(write, value, expected):
    assert write(value) == expected


def test_nouns_agree_with_their_numbers():
    assert count(1, "worker") == "1 worker"
    assert count(0, "worker") == "0 workers"
    assert count(1000, "class") == "1,000 classes"
    assert count(2, "batch") == "2 batches"
    assert count(2, "epoch") == "2 epochs"
