"""Make one record of the ranks' records of a trial."""

from collections.abc import Mapping

from loadbench.measure.faults import STUCK_LOADER
from loadbench.schema.cluster import RankShare
from loadbench.schema.record import Measurement, Record, Steps


def merged(records: Mapping[int, Record]) -> Record:
    if failed := {rank: record for rank, record in records.items() if record.failure}:
        # The others fail later, or lose their connection, or wait in vain.
        rank = min(failed, key=lambda r: (_is_bystander(failed[r]), failed[r].wall_s))
        failure = failed[rank].failure
        assert failure
        named = failure.model_copy(update={"cause": f"on rank {rank}, {failure.cause}"})
        return failed[rank].model_copy(update={"failure": named})
    first = records[0]
    measurements = [record.measurement for record in records.values() if record.measurement]
    if first.trial.kind == "train" and len(records) > 1:
        return first.model_copy(update={"measurement": _in_step(measurements)})
    if reductions := [m.all_reduce for m in measurements if m.all_reduce]:
        transports = tuple(sorted({name for each in reductions for name in each.transports}))
        whole = Measurement(all_reduce=reductions[0].model_copy(update={"transports": transports}))
        return first.model_copy(update={"measurement": whole})
    return min(records.values(), key=lambda record: record.images_per_s or 0)  # It sets the pace.


def _is_bystander(record: Record) -> bool:
    stuck = record.failure and record.failure.cause.startswith(STUCK_LOADER)
    return record.status in ("lost-peer", "timeout") and not stuck


def _in_step(measurements: list[Measurement]) -> Measurement:
    """The ranks end each step together, so the one whose batch came last held up the rest.

    That rank waited for nobody, and its phases are the job's. No clocks need to agree.
    """
    every = [m.steps for m in measurements if m.steps]
    count = len(every[0].durations_s)
    last = [max(every, key=lambda steps: steps.phases_s["wait"][n]) for n in range(count)]
    steps = Steps(
        durations_s=tuple(each.durations_s[n] for n, each in enumerate(last)),
        phases_s={
            phase: tuple(each.phases_s[phase][n] for n, each in enumerate(last))
            for phase in every[0].phases_s
        },
        copy_s=every[0].copy_s,
        launch_s=every[0].launch_s,
    )
    shares = tuple(
        RankShare(
            rank=rank,
            step_s=measurements[rank].ceiling_step_s,
            data_wait=own.share("wait"),
            others_wait=max(steps.share("wait") - own.share("wait"), 0),
        )
        for rank, own in enumerate(every)
    )
    slowest = measurements[max(shares, key=lambda share: share.data_wait).rank]
    figures = {"ranks": shares, "exchange_s": steps.share("exchange") * steps.mean_s}
    if slowest.exchange_s is not None:
        # Waiting for the slowest device is not the network's doing.
        alone_s = max(m.ceiling_step_s or 0 for m in measurements)
        together_s = (slowest.ceiling_step_s or 0) + slowest.exchange_s
        figures |= {"ceiling_step_s": alone_s, "exchange_s": max(together_s - alone_s, 0)}
    return slowest.model_copy(update={"steps": steps, **figures})
