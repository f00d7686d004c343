from loadbench.util.cache import cache_dir, cache_key


def test_a_relative_cache_folder_is_made_absolute(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("LOADBENCH_CACHE", "scratch")
    assert cache_dir() == tmp_path / "scratch"


def test_an_empty_variable_leaves_the_platforms_folder(monkeypatch):
    monkeypatch.setenv("LOADBENCH_CACHE", "")
    assert "loadbench" in cache_dir().parts


def test_a_key_tells_apart_parts_that_join_to_the_same_text():
    keys = [cache_key("ab", "c"), cache_key("a", "bc"), cache_key(1), cache_key("1")]
    assert len(set(keys)) == 4
    assert cache_key("ab", "c") == keys[0]
