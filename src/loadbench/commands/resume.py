"""Decide whether a sweep can go on from its saved results, and with which settings."""

from loadbench.schema.results import Results
from loadbench.settings import Settings
from loadbench.util.errors import LoadbenchError, UsageError
from loadbench.util.redact import redacted_config


def resumed_settings(earlier: Results, settings: Settings) -> Settings:
    """Return the earlier sweep's settings. Only the budget may be changed."""
    if earlier.command != "sweep":
        raise UsageError(
            f"these results are from `{earlier.command}`, and only a sweep can be resumed."
        )
    for key, value in redacted_config(settings.stored()).items():
        if key != "budget" and earlier.config.get(key) != value:
            raise UsageError(
                f"{key} differs from the sweep that is being resumed. Leave it out, or start a "
                "new sweep with another --out."
            )
    return Settings.from_stored(earlier.config).overridden_by(settings)


def continued(earlier: Results, now: Results) -> Results:
    """Return the earlier records under the new budget, if new ones would compare with them."""
    conditions_now = _conditions(now)
    for name, value in _conditions(earlier).items():
        if value != conditions_now[name]:
            raise LoadbenchError(
                f"{name} has changed since that sweep. Start a new one with another --out."
            )
    plan = earlier.plan.model_copy(update={"budget_s": now.plan.budget_s})
    return earlier.model_copy(update={"plan": plan, "config": now.config, "finished": False})


def _conditions(results: Results) -> dict[str, object]:
    return {
        "the data": results.data.fingerprint,
        "the number of usable cores": results.machine.cores,
        "the processor": results.machine.cpu,
        "the accelerator": (results.machine.gpu, results.plan.job),
        "the number of ranks": len(results.members),
        "the set of backends": results.plan.candidates,
    }
