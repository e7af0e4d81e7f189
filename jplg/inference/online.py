"""The public online steps, for control loops and streams."""

from typing import Any

import jax
from jaxtyping import Array, Float

from jplg.core.checks import ArrayInput, cast, common_dtype, full_precision
from jplg.inference import engine
from jplg.inference.arguments import (
    approximation,
    check_belief,
    check_model,
    check_step,
    in_precision,
    outline,
    read_row,
    step_precision,
)
from jplg.inference.data import check_presence
from jplg.inference.fast import select


@full_precision
def initial_belief(model: Any, *, method: Any = None) -> Any:
    """The belief about the state at the first observation, before it is read."""
    check_model(model)
    method = approximation(model, method)
    return engine.initial_belief(in_precision(model, common_dtype(*jax.tree.leaves(model))), method)


@full_precision
def update(
    model: Any, belief: Any, y_t: ArrayInput, u_t: ArrayInput | None = None, *, method: Any = None
) -> tuple[Any, Float[Array, "..."]]:
    """Condition a belief on one step's readings, and give their log density.

    `y_t` is `(..., m)`, with NaN for a missing reading. `u_t` is needed only with feed-through, so a
    controller can choose it afterwards. A second update in one step is another reading, with noise of its
    own; only the first shares noise with the process.
    """
    sizes, method = check_model(model), approximation(model, method)
    if u_t is not None or (sizes.inputs and outline(model).D is not None):
        check_presence(u_t, sizes.inputs)
    model, belief, u, dtype = _prepare(model, belief, method, u_t, sizes.inputs, y_t)
    y = cast(read_row("y_t", y_t, sizes.channels, gaps=True), dtype)
    return select.run("update", model, (y, u), belief, method)


@full_precision
def predict(model: Any, belief: Any, u_t: ArrayInput | None = None, *, method: Any = None) -> Any:
    """Advance a belief by one step, under the input `u_t` of shape `(..., l)`."""
    sizes, method = check_model(model), approximation(model, method)
    if u_t is not None or (sizes.inputs and outline(model).B is not None):
        check_presence(u_t, sizes.inputs)
    model, belief, u, _ = _prepare(model, belief, method, u_t, sizes.inputs)
    return select.run("predict", model, (None, u), belief, method)


def _prepare(
    model: Any, belief: Any, method: Any, u_t: Any, inputs: int | None, y_t: Any = None
) -> tuple[Any, ...]:
    check_belief("belief", belief, model, method)
    check_step(belief, model)
    dtype = step_precision(model, belief, y_t, u_t)
    u = None if u_t is None else cast(read_row("u_t", u_t, inputs, gaps=False), dtype)
    return in_precision(model, dtype), in_precision(belief, dtype), u, dtype
