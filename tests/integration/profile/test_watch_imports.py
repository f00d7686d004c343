import subprocess
import sys

SCRIPT = """
import sys
import loadbench

for _ in loadbench.watch(range(3)):
    sum(range(100_000))
print(*sorted({"torch", "numpy", "pydantic", "matplotlib", "rich"} & set(sys.modules)))
"""


def test_watching_a_loop_loads_no_heavy_library():
    done = subprocess.run(
        [sys.executable, "-c", SCRIPT], capture_output=True, text=True, check=True
    )
    assert "Training runs at" in done.stderr
    assert done.stdout.strip() == ""
