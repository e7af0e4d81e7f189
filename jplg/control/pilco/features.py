"""Functions whose moments under a Gaussian input are known exactly: angles, squashing, and chains."""

from collections.abc import Callable, Sequence

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jplg.core.checks import ArrayInput, full_precision
from jplg.core.moments import Moments
from jplg.gp.expectations import exp_times_expm1
from jplg.gp.inputs import join, join_gaussian, state_moments
from jplg.methods.traced import shaped
from jplg.models.functions import check_signature, release


class AngleFeatures(eqx.Module):
    """Replace angles by their sines and cosines: `x` becomes (the other entries, the sines, the cosines).

    Args:
        angles: The positions in `x` that hold angles, in radians. A second argument `u` is joined to `x`.

    Example:
        >>> print(jplg.control.AngleFeatures([0])([0.0, 5.0]))
        [5. 0. 1.]
    """

    angles: tuple[int, ...] = eqx.field(static=True)

    def __init__(self, angles: Sequence[int] | np.ndarray | Array):
        positions = np.asarray(angles).tolist()
        valid = isinstance(positions, list) and all(isinstance(i, int) and i >= 0 for i in positions)
        if not valid or len(set(positions)) < len(positions):
            raise ValueError(f"angles is {angles}; wanted a sequence of distinct positions, counted from 0.")
        self.angles = tuple(positions)

    def __call__(self, x: ArrayInput, u: ArrayInput | None = None) -> Array:
        x = join(x, u)
        plain, angles = self._split(x.shape[-1])
        return jnp.concatenate([x[..., plain], jnp.sin(x[..., angles]), jnp.cos(x[..., angles])], axis=-1)

    @full_precision
    def moments(self, mean: ArrayInput, cov: ArrayInput, u: ArrayInput | None = None) -> Moments:
        """The exact moments for x ~ N(mean, cov)."""
        mean, cov, n = join_gaussian(mean, cov, u)
        plain, angles = self._split(len(mean))
        identity = jnp.eye(len(mean), dtype=mean.dtype)
        phases = jnp.repeat(jnp.array([0, jnp.pi / 2], mean.dtype), len(angles))
        trig_mean, trig_cov, trig_slope = sine_moments(identity[np.tile(angles, 2)], phases, mean, cov)
        slope = jnp.concatenate([identity[plain], trig_slope])
        spread = (slope @ cov @ slope.T).at[len(plain) :, len(plain) :].set(trig_cov)
        return state_moments(jnp.concatenate([mean[plain], trig_mean]), spread, slope, cov, n)

    def _split(self, size: int) -> tuple[np.ndarray, np.ndarray]:
        if any(i >= size for i in self.angles):
            raise ValueError(f"angles is {self.angles}, but x has only {size} entries.")
        return np.delete(np.arange(size), list(self.angles)), np.array(self.angles, int)


class Squash(eqx.Module):
    """Bound each entry smoothly: `limit * (9 sin z + sin 3z) / 8`.

    Its slope at zero is `1.5 * limit` and its flat top is at π/2. Being periodic, it reverses past π.

    Args:
        limit: The largest magnitude, one for all entries or one for each. It is not a trainable leaf.

    Example:
        >>> print(jplg.control.Squash(10)([np.pi / 2]))
        [10.]
    """

    limit: tuple[float, ...] = eqx.field(static=True)

    def __init__(self, limit: ArrayInput):
        limits = np.atleast_1d(np.asarray(limit, float))
        if limits.ndim != 1 or not limits.size or not (np.isfinite(limits) & (limits > 0)).all():
            raise ValueError(f"limit is {limit}; wanted a finite positive number, or one for each input.")
        self.limit = tuple(limits.tolist())

    @full_precision
    def __call__(self, x: ArrayInput, u: None = None) -> Array:
        z = join(x, u, self._size)
        sine = jnp.sin(z)
        return jnp.array(self.limit, z.dtype) * sine * (3 - sine**2) / 2

    @full_precision
    def moments(self, mean: ArrayInput, cov: ArrayInput, u: None = None) -> Moments:
        """The exact moments for z ~ N(mean, cov)."""
        mean, cov, n = join_gaussian(mean, cov, u, self._size)
        identity = jnp.eye(len(mean), dtype=mean.dtype)
        rates = jnp.concatenate([identity, 3 * identity])
        value, spread, slope = sine_moments(rates, jnp.zeros(len(rates), mean.dtype), mean, cov)
        mix = jnp.array(self.limit, mean.dtype)[:, None] * jnp.hstack([9 * identity, identity]) / 8
        return state_moments(mix @ value, mix @ spread @ mix.T, mix @ slope, cov, n)

    @property
    def _size(self) -> int | None:
        return len(self.limit) if len(self.limit) > 1 else None


class Chain(eqx.Module):
    """Functions applied one after another, such as `Chain(AngleFeatures([3]), RBFPolicy(...), Squash(10))`.

    Its moments are exact for each link, and take what passes between links to be Gaussian.

    Args:
        *links: Functions of one vector, in the order in which they apply.

    Example:
        >>> from jplg.control import Chain, LinearPolicy, Squash
        >>> print(Chain(LinearPolicy([[np.pi / 2]]), Squash(10))([-1.0]))
        [-10.]
    """

    links: tuple[Callable, ...]

    def __init__(self, *links: Callable):
        if not links or not all(map(callable, links)):
            raise TypeError(
                f"Chain got {[type(link).__name__ for link in links]}; wanted one or more functions."
            )
        self.links = tuple(
            link if isinstance(link, eqx.Module) else jax.tree_util.Partial(link) for link in links
        )

    def __call__(self, x: ArrayInput, u: ArrayInput | None = None) -> Array:
        value = join(x, u)
        for link in self.links:
            value = link(value)
        return value

    @full_precision
    def moments(self, mean: ArrayInput, cov: ArrayInput, u: ArrayInput | None = None) -> Moments:
        """The moments for x ~ N(mean, cov). Every link must have a `moments` method."""
        mean, cov, n = join_gaussian(mean, cov, u)
        spread, slope = cov, jnp.eye(len(mean), dtype=mean.dtype)
        for link in self.links:
            mean, spread, link_slope = exact_moments("a link of the Chain", link, mean, spread)
            slope = link_slope @ slope
        return state_moments(mean, spread, slope, cov, n)


def exact_moments(name: str, function: Callable, mean: Array, cov: Array) -> tuple[Array, Array, Array]:
    """The mean, covariance and expected Jacobian that a function's own `moments` method gives."""
    if not hasattr(function, "moments"):
        raise TypeError(
            f"{name} is a {type(function).__name__}, which has no `moments` method. Moment matching needs "
            "one: build it from the parts in jplg.control, or use pathwise rollouts, which take any function."
        )
    check_signature(f"{name}.moments", release(function.moments), "mean", "cov")
    result = function.moments(mean, cov)
    if isinstance(result, Moments) and result.slope is not None:
        return result.mean, result.cov, result.slope
    parts = (result.mean, result.cov, result.cross_cov) if isinstance(result, Moments) else result
    if not isinstance(parts, tuple | list) or len(parts) != 3:
        raise TypeError(
            f"{name}.moments must return a Moments, or the tuple (mean, cov, cross_cov); got {type(result)}."
        )
    value, spread, cross = (jnp.asarray(part, mean.dtype) for part in parts)
    d, e = len(mean), value.size
    spread = shaped(f"The cov of {name}.moments", spread, (e, e), mean.dtype)
    cross = cross[:, None] if e == 1 and cross.ndim == 1 else cross
    cross = shaped(f"The cross_cov of {name}.moments", cross, (d, e), mean.dtype)
    # Inverting the correlations keeps a state in small units from passing for a known one.
    scale = jax.lax.stop_gradient(jnp.where(jnp.diag(cov) > 0, jnp.diag(cov), 1) ** -0.5)
    inverse = jnp.linalg.pinv(cov * jnp.outer(scale, scale), hermitian=True) * jnp.outer(scale, scale)
    return value.ravel(), spread, cross.T @ inverse


def sine_moments(
    rates: Float[Array, "k d"], phases: Float[Array, " k"], mean: Array, cov: Array
) -> tuple[Array, Array, Array]:
    """The mean, covariance and expected Jacobian of sin(rates @ x + phases), for x ~ N(mean, cov)."""
    angle, angle_cov = rates @ mean + phases, rates @ cov @ rates.T
    log_damping = -jnp.diag(angle_cov) / 2
    both = log_damping[:, None] + log_damping
    spread = exp_times_expm1(both, angle_cov) * jnp.cos(angle[:, None] - angle)
    spread -= exp_times_expm1(both, -angle_cov) * jnp.cos(angle[:, None] + angle)
    damping = jnp.exp(log_damping)
    return damping * jnp.sin(angle), spread / 2, (damping * jnp.cos(angle))[:, None] * rates
