"""The base of every stored value."""

from pydantic import BaseModel, ConfigDict


class Frozen(BaseModel):
    """A value that cannot change, and that refuses unknown keys, infinity and NaN."""

    # Validators are built on first use, so that importing a schema is quick.
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)
