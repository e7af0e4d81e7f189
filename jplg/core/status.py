"""Numerical failure, reported as data so that one trajectory cannot sink a batch."""

import enum

import jax.numpy as jnp
from jaxtyping import Array, Bool, Int


class Status(enum.IntEnum):
    """Why a trajectory failed. Results hold these codes as integer arrays, in which 0 means success.

    Example:
        >>> print(jplg.Status(0))
        No failure.
    """

    OK = 0
    INVALID_MODEL = 1
    INVALID_DATA = 2
    SINGULAR = 3
    NOT_FINITE = 4
    UNSTABLE = 5
    UNRESOLVED = 6
    INDEFINITE = 7
    NO_STEADY_STATE = 8
    NO_MODE = 9

    @property
    def message(self) -> str:
        """The cause and a remedy."""
        return _MESSAGES[self]

    def __str__(self) -> str:
        return self.message


_MESSAGES = {
    Status.OK: "No failure.",
    Status.INVALID_MODEL: (
        "The model has a non-finite entry, or a covariance that is not symmetric positive semidefinite. "
        "Build covariances from factors, or construct the model outside jit to see which array is at fault."
    ),
    Status.INVALID_DATA: (
        "y has an infinite reading, or u is not finite before the last reading. "
        "Mark missing readings with NaN, and supply every input."
    ),
    Status.SINGULAR: (
        "The model predicts a reading with no uncertainty, so the reading has no density. "
        "Give that sensor or its states some noise, or drop a duplicated channel."
    ),
    Status.NOT_FINITE: (
        "A mean or covariance overflowed, or a function of the model returned NaN. "
        "Look for unstable states that no sensor sees, check the domain of f and h, or use float64. "
        "In continuous time, the drift may be too fast for its steps: raise substeps."
    ),
    Status.UNSTABLE: (
        "A Stationary() start needs every eigenvalue of A inside the unit circle. "
        "Use Diffuse() for the states that are not stable."
    ),
    Status.UNRESOLVED: (
        "The readings do not determine every Diffuse() state, so the answer has infinite variance. "
        "Supply more readings, or give those states a finite initial covariance."
    ),
    Status.INDEFINITE: (
        "An approximation produced a covariance that is not positive semidefinite. "
        "Choose sigma points without negative weights, such as Unscented() or Cubature()."
    ),
    Status.NO_STEADY_STATE: (
        "The Riccati equation has no stabilising solution, or the loop is unstable. The inputs must reach, "
        "and the sensors see, every unstable mode; run the call outside jit to see the cause."
    ),
    Status.NO_MODE: (
        "Laplace found no peak of the posterior. log_density must be finite and twice differentiable near "
        "the predicted states. Allow more iterations, narrow the prior, or use Particles."
    ),
}


def flag(failed: Bool[Array, "..."], code: Status) -> Int[Array, "..."]:
    """`code` where `failed`, and OK elsewhere."""
    return jnp.where(failed, jnp.int32(code), jnp.int32(Status.OK))


def first(status: Int[Array, "..."], *later: Int[Array, "..."]) -> Int[Array, "..."]:
    """The earliest failure, which is the cause of the others."""
    for code in later:
        status = jnp.where(status == 0, code, status)
    return status
