from loadbench.data import sample


def generated_files(root):
    sample.generate(root, {"train": 20})
    return [path.read_bytes() for path in sorted(root.glob("*/*/*"))]


def test_the_sample_set_is_deterministic(tmp_path):
    files = generated_files(tmp_path / "a")
    assert files == generated_files(tmp_path / "b")
    assert len(set(files)) == 20
