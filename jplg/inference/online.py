"""The public online steps, for control loops and streams."""

from typing import Any

from jaxtyping import Array, Float

from jplg.core.checks import ArrayInput, cast, full_precision
from jplg.inference.arguments import (
    check_belief,
    check_model,
    check_step,
    in_precision,
    outline,
    read_row,
    step_precision,
)
from jplg.inference.belief import Belief
from jplg.inference.data import check_presence
from jplg.inference.linear import online as linear


@full_precision
def initial_belief(model: Any, *, method: Any = None) -> Belief:
    """The belief about the state at the first observation, before it is read."""
    check_model(model)
    return linear.initial_belief(model)


@full_precision
def update(
    model: Any, belief: Belief, y_t: ArrayInput, u_t: ArrayInput | None = None, *, method: Any = None
) -> tuple[Belief, Float[Array, "..."]]:
    """Condition a belief on one step's readings, and give their log density.

    `y_t` is `(..., m)`, with NaN for a missing reading. `u_t` is needed only with feed-through, so a
    controller can choose it afterwards. A second update in one step is another reading, with noise of its
    own; only the first shares noise with the process.
    """
    sizes = check_model(model)
    if u_t is not None or outline(model).D is not None:
        check_presence(u_t, sizes.inputs)
    model, belief, u, dtype = _prepare(model, belief, u_t, sizes.inputs, y_t)
    return linear.update(model, belief, cast(read_row("y_t", y_t, sizes.channels, gaps=True), dtype), u)


@full_precision
def predict(model: Any, belief: Belief, u_t: ArrayInput | None = None, *, method: Any = None) -> Belief:
    """Advance a belief by one step, under the input `u_t` of shape `(..., l)`."""
    sizes = check_model(model)
    if u_t is not None or outline(model).B is not None:
        check_presence(u_t, sizes.inputs)
    model, belief, u, _ = _prepare(model, belief, u_t, sizes.inputs)
    return linear.predict(model, belief, u)


def _prepare(model: Any, belief: Belief, u_t: Any, inputs: int | None, y_t: Any = None) -> tuple[Any, ...]:
    check_belief("belief", belief, model)
    check_step(belief, model)
    dtype = step_precision(model, belief, y_t, u_t)
    u = None if u_t is None else cast(read_row("u_t", u_t, inputs, gaps=False), dtype)
    return in_precision(model, dtype), in_precision(belief, dtype), u, dtype
