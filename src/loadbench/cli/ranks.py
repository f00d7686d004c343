"""What `sweep`, `run` and `scale` do when there are several ranks."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import click

from loadbench.settings.config import TIMEOUT_S, Config

if TYPE_CHECKING:
    from loadbench.measure.team import Team


@contextmanager
def leading(config: Config, nproc: int | None) -> Iterator["Team | None"]:
    """Only rank 0, or a lone process, enters the block. A launcher or a follower exits instead."""
    from loadbench.measure.team import joined, under_torchrun

    context = click.get_current_context()
    if nproc and nproc > 1 and not under_torchrun():
        from loadbench.measure.launch import launch

        launch(nproc, context.obj)
        context.exit()
    with joined(config.get("timeout", TIMEOUT_S)) as team:
        if team and team.rank:
            from loadbench.commands.ranks import follow

            follow(team, config)
        else:
            yield team
            if team:
                team.exchange({})  # An empty order dismisses the followers.
            return
    context.exit()
