"""The settings of the Laplace approximation."""

import equinox as eqx

from jplg.core.checks import check_count
from jplg.methods.base import Method


class Laplace(Method):
    """Find the most probable states, and use the Gaussian with the posterior's curvature there.

    It is for a `Nonlinear` model with a smooth `log_density`: counts, binary data or heavy tails. `smooth`
    and `log_likelihood` find the mode of the whole path. `filter`, `forecast` and `update` find that of one
    step at a time, so the filter's likelihood is a slightly different approximation. The start may be
    `Diffuse`.

    Args:
        iterations: The most steps of the search for a mode. If it finds none, the status is `NO_MODE`.

    Example:
        >>> counts = jplg.Nonlinear(
        ...     f=lambda x, u: x, h=lambda x, u: jnp.exp(x), Q=0, R=1, initial_mean=0,
        ...     initial_cov=jplg.Diffuse(), log_density=lambda y, x, u: y * x - jnp.exp(x),
        ... )
        >>> print(f"{jnp.exp(jplg.filter(counts, [4.0], method=jplg.Laplace()).mean[0, 0]):.2f}")
        4.00
    """

    iterations: int = eqx.field(static=True)

    def __init__(self, iterations: int = 200) -> None:
        self.iterations = check_count("iterations", iterations)
