"""How a job scales over ranks, what the network costs it, and what would help."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from statistics import fmean, median

from loadbench.analysis import network
from loadbench.analysis.stats import Basis, Estimate, Noise
from loadbench.schema.base import Frozen
from loadbench.schema.cluster import AllReduce, Member
from loadbench.schema.record import Record
from loadbench.schema.results import Results
from loadbench.schema.trial import Exchange, Trial
from loadbench.util.formatting import count

TARGET_EFFICIENCY = 0.9
ASSUMED_SPREAD = 0.05


class Scope(Frozen):
    ranks: int
    nodes: int
    images_per_s: Estimate
    """For each rank."""
    efficiency: Estimate | None
    """Against one rank."""
    exposed_s: float
    """The communication in a step that the backward pass does not hide."""


class Link(Frozen):
    ranks: int
    nodes: int
    library: str
    transports: tuple[str, ...]
    gradient_bytes: int
    latency_s: float
    bucket_bus_bytes_per_s: float
    bus_bytes_per_s: float


class Remedy(Frozen):
    title: str
    gain: Estimate
    cost: str
    code: str


class Forecast(Frozen):
    """Predicted images per second, for all ranks together."""

    nodes: int
    bus_bytes_per_s: float
    all_reduce: float
    parameter_servers: float
    """With one dedicated server for each node."""


class Scaling(Frozen):
    scopes: tuple[Scope, ...]
    links: tuple[Link, ...]
    needed_bus_bytes_per_s: float | None
    """For 90% efficiency; predicted."""
    link_bytes_per_s: float | None
    """As the user stated it."""
    remedies: tuple[Remedy, ...]
    forecasts: tuple[Forecast, ...]


def scaling(results: Results) -> Scaling | None:
    if results.command != "scale":
        return None
    groups: dict[Trial, list[Record]] = defaultdict(list)
    for record in (record for record in results.records if not record.failure):
        groups[record.trial].append(record)
    rates = {
        t: [(r.round, r.images_per_s or 0) for r in rs]
        for t, rs in groups.items()
        if t.kind == "train"
    }
    noise, world = Noise(rates.values(), ASSUMED_SPREAD), len(results.members)
    basis: Basis = "emulated" if results.plan.job.emulation else "measured"
    setting = next(results.plan.grid())
    whole, alone = Trial("train", setting), Trial("train", setting, ranks=1)

    def ratio(ours: Trial, theirs: Trial) -> Estimate | None:
        if theirs not in rates:
            return None
        paired = noise.paired(rates[ours], noise, rates[theirs], basis)
        return paired or noise.estimate(rates[ours], basis).over(
            noise.estimate(rates[theirs], basis)
        )

    def nodes(trial: Trial) -> int:
        return len({member.node for member in results.members[: trial.ranks]})

    plain = sorted(
        (t for t in rates if (t.setting, t.exchange) == (setting, Exchange())),
        key=lambda t: t.ranks or world,
    )
    scopes = [
        Scope(
            ranks=trial.ranks or world,
            nodes=nodes(trial),
            images_per_s=noise.estimate(rates[trial], basis),
            efficiency=ratio(trial, alone) if trial != alone else None,
            exposed_s=fmean(r.measurement.exchange_s or 0 for r in groups[trial] if r.measurement),
        )
        for trial in plain
    ]
    timed = {
        t: [r.measurement.all_reduce for r in rs if r.measurement and r.measurement.all_reduce]
        for t, rs in groups.items()
    }
    timed = dict(
        sorted(
            ((t, found) for t, found in timed.items() if found),
            key=lambda item: item[0].ranks or world,
        )
    )
    links = [_link(found, trial.ranks or world, nodes(trial)) for trial, found in timed.items()]
    remedies = [
        _remedy(t, whole, gain) for t in rates if t not in plain and (gain := ratio(t, whole))
    ]
    stated, needed, forecasts = results.config.get("link_speed"), None, []
    if alone in rates and whole in rates and links and links[-1].ranks == world:
        size = setting.compute.batch_size
        buckets = next(iter(timed.values()))[0].buckets_bytes
        model = network.StepModel(size / scopes[0].images_per_s.value, buckets, links[-1].latency_s)
        needed = model.needed_bytes_per_s(TARGET_EFFICIENCY, network.ring_traffic(world))
        forecasts = list(_forecasts(model, links[-1], scopes[-1], size, stated))
    return Scaling(
        scopes=tuple(scopes),
        links=tuple(links),
        needed_bus_bytes_per_s=needed,
        link_bytes_per_s=stated,
        remedies=tuple(sorted(remedies, key=lambda remedy: -remedy.gain.value)),
        forecasts=tuple(forecasts),
    )


def _link(found: Sequence[AllReduce], ranks: int, nodes: int) -> Link:
    first = found[0]
    return Link(
        ranks=ranks,
        nodes=nodes,
        library=first.library,
        transports=first.transports,
        gradient_bytes=first.gradient_bytes,
        latency_s=median(each.latency_s for each in found),
        bucket_bus_bytes_per_s=network.bus_bytes_per_s(
            max(first.buckets_bytes), median(each.bucket_s for each in found), ranks
        ),
        bus_bytes_per_s=network.bus_bytes_per_s(
            first.gradient_bytes, median(each.gradient_s for each in found), ranks
        ),
    )


def _forecasts(
    model: network.StepModel, link: Link, now: Scope, batch_size: int, stated: float | None
) -> Iterator[Forecast]:
    measured = link.bus_bytes_per_s
    # Whatever the model does not explain today, such as waiting for data, is taken to stay.
    rest_s = max(
        batch_size / now.images_per_s.value
        - model.step_s(measured, network.ring_traffic(now.ranks)),
        0,
    )
    cases = [
        (now.nodes, speed) for speed in (stated or 2 * measured, 10 * measured) if now.nodes > 1
    ]
    # On one node no network was measured, so only a stated speed can say what more nodes give.
    between = measured if now.nodes > 1 else stated
    cases += [(factor * now.nodes, between) for factor in (2, 4) if between]
    for nodes, speed in cases:
        ranks = now.ranks * nodes // now.nodes
        traffics = (network.ring_traffic(ranks), network.server_traffic(nodes, nodes))
        ring, servers = (
            ranks * batch_size / (model.step_s(speed, each) + rest_s) for each in traffics
        )
        yield Forecast(
            nodes=nodes, bus_bytes_per_s=speed, all_reduce=ring, parameter_servers=servers
        )


def _remedy(trial: Trial, whole: Trial, gain: Estimate) -> Remedy:
    exchange, size = trial.exchange, trial.setting.compute.batch_size
    larger = "The effective batch grows {}-fold; retune the learning rate."
    if exchange.compression != "off":
        title, cost = (
            f"Send gradients as {exchange.compression}",
            "Gradients lose precision; check accuracy once.",
        )
        code = (
            "from torch.distributed.algorithms.ddp_comm_hooks import default_hooks\n"
            f"model.register_comm_hook(None, default_hooks.{exchange.compression}_compress_hook)"
        )
    elif exchange.accumulate > 1:
        title, cost = (
            f"Exchange gradients every {exchange.accumulate} steps",
            larger.format(exchange.accumulate),
        )
        code = (
            f"with model.no_sync():  # In all but the last of every {exchange.accumulate} steps.\n"
            "    torch.nn.functional.cross_entropy(model(images), labels).backward()"
        )
    elif trial.setting != whole.setting:
        title, code = f"Use a batch of {size} on each rank", f"batch_size = {size}"
        cost = larger.format(size // whole.setting.compute.batch_size)
    else:
        title, cost = f"Use buckets of {exchange.bucket_mb} MiB", "The optimisation is unchanged."
        code = (
            "model = torch.nn.parallel.DistributedDataParallel(model, "
            f"bucket_cap_mb={exchange.bucket_mb})"
        )
    return Remedy(title=title, gain=gain, cost=cost, code=code)


def layout_warnings(members: Sequence[Member]) -> Iterator[str]:
    ranks = Counter(member.node for member in members)
    nodes = {member.node: member for member in members}
    for node, member in nodes.items():
        if (idle := member.visible_gpus - ranks[node]) > 0:
            yield (
                f"Node {node} has {count(idle, 'GPU')} that no rank uses. One process drives one "
                f"GPU: start {member.visible_gpus} there, with --nproc-per-node."
            )
    if len(set(ranks.values())) > 1:
        listed = ", ".join(f"node {node} has {number}" for node, number in ranks.items())
        yield (
            f"The nodes have unequal numbers of ranks: {listed}. Some launchers, such as BytePS's, "
            "hang on that."
        )
    for boot_id in dict.fromkeys(member.boot_id for member in members if member.boot_id):
        if len(names := sorted({m.hostname for m in members if m.boot_id == boot_id})) > 1:
            yield (
                f"{', '.join(names)} are pods on one machine, so NCCL cannot use P2P or shared "
                "memory between them. Use one pod for each machine."
            )
