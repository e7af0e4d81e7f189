"""The first two moments of a function of a Gaussian variable."""

from jaxtyping import Array, Float

from jplg.core.precision import Result, survives_rounding


class Moments(Result):
    """Moments of `function(x)` for Gaussian `x`.

    Attributes:
        mean: E[function(x)].
        cov: Cov[function(x)].
        cross_cov: Cov[x, function(x)].
        slope: The expected Jacobian, where it is known. It equals `cross_cov.T @ inv(Cov[x])`, and is
            still defined when Cov[x] is singular.

    Example:
        >>> print(f"{jplg.moments(jnp.square, 1.0, 0.5).cross_cov[0, 0]:.2f}")
        1.00
    """

    mean: Float[Array, "*batch e"]
    cov: Float[Array, "*batch e e"]
    cross_cov: Float[Array, "*batch d e"]
    slope: Float[Array, "*batch e d"] | None = None

    @property
    def _survives_rounding(self) -> bool:
        return survives_rounding(self.mean[..., None, :], self.cov[..., None, :, :])
