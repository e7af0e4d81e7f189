"""What a verb scans, whatever the model and the method."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Int

from jplg.core.lanes import Mask
from jplg.core.status import Status, flag
from jplg.inference.batch import Batched, align


class Series(NamedTuple):
    """All that has a time axis, of length one where it does not vary. A step gets one row of it.

    Attributes:
        laws: The model and its inputs, in the form that the scheme wants.
        y: The readings, NaN where missing.
        pattern: Which readings there are, if the batch agrees. Linear models can then share covariances.
    """

    laws: Any
    y: Any
    pattern: Any = None

    @property
    def seen(self) -> Mask:
        return ~jnp.isnan(self.y) if self.pattern is None else self.pattern


class Problem(NamedTuple):
    """A tree of `Batched` arrays, until `run` puts them in lanes.

    Attributes:
        series: The model and the data.
        start: The scheme's state at the first step.
        lengths: How many rows are each trajectory's own, if not all.
    """

    series: Series
    start: Any
    lengths: Any = None


class Window(NamedTuple):
    """The steps that a verb covers.

    Attributes:
        steps: How many.
        u: The inputs at each.
        first: The first step's number, if it is not zero.
        channels: The number of readings a step, if it is known.
        senses: Whether the verb needs the sensors...
        advances: ...and the dynamics.
        anchors: If readings of quaternions are posed as steps from these, `channels` counts their rows.
    """

    steps: Any
    u: Batched | None
    first: Int[Array, "..."] | None = None
    channels: int | None = None
    senses: bool = True
    advances: bool = True
    anchors: Batched | None = None

    def rows(self, array: Any, core: int) -> Any:
        """These steps of a model's array, which has a time axis before its `core` axes."""
        if array is None:
            return None
        if self.first is None or array.shape[-core - 1] in (1, self.steps):
            return Batched(array, core + 1)
        lead = jnp.broadcast_shapes(array.shape[: -core - 1], self.first.shape)
        index = self.first[..., None] + jnp.arange(self.steps, dtype=jnp.int32)
        array, index = (align(a, core + 1, lead) for a in (array, index.reshape(*index.shape, *[1] * core)))
        return Batched(jnp.take_along_axis(array, index, -core - 1, mode="clip"), core + 1)

    def overrun(self, given: Any) -> Int[Array, "..."]:
        """A failure where the model's `PerStep` arrays, which have `given` steps, end too soon."""
        check_steps(given, self.steps, resumed=self.first is not None)
        if given is None or given == self.steps or self.first is None:
            return jnp.int32(Status.OK)
        return flag(self.first + self.steps > given, Status.INVALID_MODEL)


def check_steps(given: Any, steps: Any, resumed: bool) -> None:
    """Refuse `PerStep` arrays of the wrong length. A run from a belief may take only some of their rows."""
    if given is not None and given != steps and (not resumed or given < steps):
        raise ValueError(
            f"The model's PerStep arrays must have {steps} steps, one for each row in time; got {given}."
        )
