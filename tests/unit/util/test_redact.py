import pytest

from loadbench.util.redact import redacted, redacted_config


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("https://u:p@h:8/a@b.tar?x=1@2", "https://REDACTED@h:8/a@b.tar?REDACTED"),
        ("http://h:80/a@b/my shards?token", "http://h:80/a@b/my shards?REDACTED"),
        ("s3://id:se/cret@b/a-??.tar", "s3://REDACTED@b/a-??.tar"),
        ("/cwd/https:/u:p@h/a?x=1", "/cwd/https:/REDACTED@h/a?REDACTED"),
        ("/a/b?c=d@e", "/a/b?c=d@e"),
    ],
)
def test_secrets_are_replaced_once(text, expected):
    assert redacted(text) == expected
    assert redacted(expected) == expected


def test_a_config_is_redacted_in_a_copy():
    config = {"data": ["https://h/a?token"], "seed": 1}
    assert redacted_config(config) == {"data": ["https://h/a?REDACTED"], "seed": 1}
    assert config["data"] == ["https://h/a?token"]
    assert redacted_config({"seed": 1}) == {"seed": 1}
