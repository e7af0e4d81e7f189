"""A linear model in the form that `scipy.signal` and python-control take."""

import math
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from jplg.core.checks import concrete
from jplg.core.precision import public_builder
from jplg.diagnostics.responses import as_lds, constant, matrices
from jplg.models.batches import batch_shape
from jplg.models.state_space import LinearModel

Matrix = Float[np.ndarray, "..."]


class Exported(NamedTuple):
    """A model's response to its inputs, as departures from a point of rest. Its arrays are NumPy's float64.

    Attributes:
        system: `(A, B, C, D, dt)`, which `scipy.signal.dlsim(system, ...)` and `control.ss(*system)` take.
        input: `(l,)`: the input at rest. It is zero unless an integrator needs another to stand still.
        state: `(n,)`: the state at rest.
        output: `(m,)`: the readings at rest. Add them to what the system gives.
        initial_state: `(n,)`: the model's initial mean, less `state`.
    """

    system: tuple[Matrix, Matrix, Matrix, Matrix, float]
    input: Float[np.ndarray, " l"]
    state: Float[np.ndarray, " n"]
    output: Float[np.ndarray, " m"]
    initial_state: Float[np.ndarray, " n"]


@public_builder
def to_system(model: LinearModel, dt: float = 1.0) -> Exported:
    """Give a linear model to `scipy.signal` or python-control, which know neither offsets nor noise.

    Args:
        model: One `LDS` or `PLG` that has inputs and is constant in time.
        dt: The length of a step, in your unit of time.

    Returns:
        The `Exported`.

    Raises:
        ValueError: If an offset moves the state for ever, whatever the input.

    Example:
        >>> from scipy import signal
        >>> lag = jplg.LDS(A=0.5, B=1, H=1, Q=1, R=1, state_offset=10, initial_mean=20, initial_cov=1)
        >>> plant = jplg.to_system(lag)
        >>> print(signal.dlsim(plant.system, np.ones(3))[1].ravel() + plant.output)
        [20.  21.  21.5]
    """
    if not concrete(model, dt):
        raise TypeError("to_system cannot be traced. Use step_response or frequency_response.")
    if not 0 < dt < math.inf:
        raise ValueError(f"dt must be a finite number above zero; got {dt!r}.")
    if shape := batch_shape(lds := as_lds(model)):
        raise ValueError(f"model has batch axes {shape}, and a plant is one system. Pass model[k].")
    A, B, C, D = (np.array(matrix, float) for matrix in matrices(lds))
    drift, offset = (
        np.zeros(len(rows)) if (own := constant(lds, name)) is None else np.array(own, float)
        for name, rows in (("state_offset", A), ("observation_offset", C))
    )
    state, at_rest = np.split(_rest(np.eye(len(A)) - A, B, drift), [len(A)])
    start = np.array(lds.initial_mean, float) - state
    return Exported((A, B, C, D, float(dt)), at_rest, state, C @ state + D @ at_rest + offset, start)


def _rest(decay: np.ndarray, B: np.ndarray, drift: np.ndarray) -> np.ndarray:
    """A state and an input, joined, for which `decay @ state - B @ input` is the drift."""
    for inputs in (0 * B, B):
        equations = np.column_stack([decay, -inputs, drift])
        # With rows and columns of like size, neither the rank nor the test depends on units.
        columns = abs(equations).max(0, initial=np.finfo(float).tiny)
        equations = equations / columns
        equations /= abs(equations).max(1, keepdims=True, initial=np.finfo(float).tiny)
        found = np.linalg.lstsq(equations[:, :-1], equations[:, -1], rcond=1e-13)[0]
        if np.allclose(equations[:, :-1] @ found, equations[:, -1], rtol=0, atol=1e-6):
            return np.where(equations[:, :-1].any(0), found, 0) * columns[-1] / columns[:-1]
    raise ValueError(
        "The model has no point of rest: its state_offset drives an integrator that no input can hold. Make "
        "that offset a column of B, for an input that is always 1."
    )
