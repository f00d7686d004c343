"""Two torchrun nodes in two network namespaces, joined by a rate-limited link. Needs root."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from harness import Targets
from known_backend import environment, loadbench, shards

SLOW_MBIT = 200
FAST_MBIT = 1600
# ResNet-18's 47 MB of gradients, and steps of two seconds: gloo's own CPU cost then hardly shows.
BATCH = 16
STEP_S = 2
JOB = (
    "--model",
    "resnet18",
    "--batch-size",
    BATCH,
    "--emulate",
    BATCH / STEP_S,
    "--repeats",
    1,
    "--seconds",
    1,
)


def ip(line: str) -> None:
    subprocess.run(["ip", *line.split()], check=True)


@contextmanager
def linked(mbit: int) -> Iterator[list[str]]:
    names = [f"loadbench{os.getpid()}-{node}" for node in range(2)]
    with ExitStack() as stack:
        for name in names:
            ip(f"netns add {name}")
            stack.callback(ip, f"netns delete {name}")
        ip(f"link add wire netns {names[0]} type veth peer name wire netns {names[1]}")
        for node, name in enumerate(names):
            ip(f"-n {name} address add 10.0.0.{node + 1}/24 dev wire")
            ip(f"-n {name} link set wire up")
            ip(f"-n {name} link set lo up")
            ip(
                f"netns exec {name} tc qdisc add dev wire root tbf rate {mbit}mbit burst 256kb "
                "latency 20ms"
            )
        yield names


def on_two_nodes(mbit: int, out: Path, *words) -> dict:
    with linked(mbit) as names, environment() as variables:
        nodes = []
        for node, name in enumerate(names):
            torchrun = [
                sys.executable,
                "-m",
                "torch.distributed.run",
                "--nnodes=2",
                f"--node-rank={node}",
                "--master-addr=10.0.0.1",
            ]
            command = [
                "ip",
                "netns",
                "exec",
                name,
                *torchrun,
                "-m",
                "loadbench",
                *words,
                *JOB,
                "--out",
                out,
            ]
            nodes.append(
                subprocess.Popen(
                    list(map(str, command)),
                    env=variables | {"GLOO_SOCKET_IFNAME": "wire"},
                    stdout=sys.stderr,
                )
            )
        assert [node.wait() for node in nodes] == [0, 0]
    return json.loads(loadbench("report", out, "--format", "json"))


def main() -> None:
    targets = Targets()
    reports = {}
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch)
        for mbit, other in ((SLOW_MBIT, FAST_MBIT), (FAST_MBIT, SLOW_MBIT)):
            reports[mbit] = on_two_nodes(
                mbit, root / str(mbit), "scale", "--skip-remedies", "--link-speed", f"{other}Mbit"
            )
        slowed = (
            "--backend",
            "known",
            "--workers",
            1,
            "--set",
            "sample_us=10000",
            "--set",
            "slow_rank=2",
        )
        straggling = on_two_nodes(FAST_MBIT, root / "slowed", "run", shards(root, 48), *slowed)[
            "best"
        ]
    for mbit, other in ((SLOW_MBIT, FAST_MBIT), (FAST_MBIT, SLOW_MBIT)):
        report = reports[mbit]
        share = report["scaling"]["links"][-1]["bus_bytes_per_s"] / (mbit * 1e6 / 8)
        targets.check(f"{mbit} Mbit/s: bus bandwidth / the limit", share, 0.9, 1.1)
        right = (report["verdict"] == "communication-bound") == (mbit == SLOW_MBIT)
        targets.check(f"{mbit} Mbit/s: the verdict {report['verdict']} is right", right, low=1)
        predicted = reports[other]["scaling"]["forecasts"][0]["all_reduce"]
        ratio = 2 * report["best"]["images_per_s"] / predicted
        targets.check(
            f"{mbit} Mbit/s: step predicted from the other link / measured", ratio, 0.85, 1.15
        )
    right = (straggling["verdict"], straggling["straggler"]) == ("input-bound", 1)
    targets.check("a slowed loader is input-bound, and its rank is named", right, low=1)
    targets.finish()


if __name__ == "__main__":
    main()
