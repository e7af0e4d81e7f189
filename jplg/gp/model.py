"""The GP model: its data and hyperparameters, from which everything else is derived."""

from collections.abc import Callable
from functools import partial
from numbers import Integral
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from jplg.core.backend import AnyArray, in_batches
from jplg.core.checks import ArrayInput, as_float, check_count, concrete, full_precision
from jplg.core.moments import Moments
from jplg.core.precision import public, public_builder
from jplg.core.printing import Printable
from jplg.gp.evidence import best_hyperparameters, covering_points
from jplg.gp.kernel import FREEDOM, SMOOTH, Kernel
from jplg.gp.pathwise import Draw
from jplg.gp.posterior import Posterior, SmoothPosterior
from jplg.gp.prior_mean import PriorMean
from jplg.gp.regression import condition, noise_floor

_MOST_POINTS = 30_000  # One matrix of this size takes 7 GB in float64, and a factorisation holds several.


class GP(Printable):
    """Gaussian-process regression, with independent outputs and a lengthscale for each input.

    Output `a` has the covariance `signal_variance[a] * k(r)`, where `r = |(x - x') / lengthscales[a]|`.
    `gp(x)` is the posterior mean and `gp(x, u)` joins the two first, so a GP serves as `f` or `h` of a
    `Nonlinear` model. Every method then counts its uncertainty; `noise_variance` belongs in `Q` or `R`.

    Nothing is cached, so a GP follows its leaves after `tree_at` or a gradient step. Each call factors the
    kernel matrix: pass many points at once, or call `prepare` before a loop, as the verbs do.

    Args:
        x: Training inputs, `(N, d)`. A 1-D array is one column.
        y: Training targets, `(N, e)`. A 1-D array is one column. NaN is a missing target.
        lengthscales: `(e, d)`, or anything that broadcasts to it.
        signal_variance: `(e,)`, or one number for all.
        noise_variance: `(e,)`, or one number for all.
        mean: The prior mean, a differentiable function from `(d,)` to `(e,)`. With `lambda z: z[:e]` the
            GP learns the differences between states and predicts the next state.
        inducing: `(M, d)` points for the sparse variational form, which costs N M² instead of N³.
        kernel: `"squared_exponential"`, `k = exp(-r² / 2)`; or for rougher functions, with two, one or no
            derivatives, `"matern52"`, `"matern32"` or `"matern12"`. Only the first has exact `moments`.

    Example:
        >>> import jax.numpy as jnp, jplg
        >>> x = jnp.linspace(-3, 3, 20)
        >>> gp = jplg.GP(x=x, y=jnp.sin(x), lengthscales=1.5, signal_variance=1, noise_variance=1e-4)
        >>> print(f"{gp([1.0])[0]:.2f}")
        0.84
    """

    x: Float[AnyArray, "N d"]
    y: Float[AnyArray, "N e"]
    lengthscales: Float[AnyArray, "e d"]
    signal_variance: Float[AnyArray, " e"]
    noise_variance: Float[AnyArray, " e"]
    inducing: Float[AnyArray, "M d"] | None
    _mean: PriorMean | None
    kernel: str = eqx.field(static=True)

    # For `refine`: the leaves it must leave alone, and those it must keep positive.
    fixed_fields: ClassVar = ("x", "y", "inducing")
    positive_fields: ClassVar = ("lengthscales", "signal_variance", "noise_variance")

    def __init__(
        self,
        x: ArrayInput,
        y: ArrayInput,
        *,
        lengthscales: ArrayInput,
        signal_variance: ArrayInput,
        noise_variance: ArrayInput,
        mean: Callable | None = None,
        inducing: ArrayInput | None = None,
        kernel: Kernel = "squared_exponential",
    ):
        if not isinstance(kernel, str) or kernel not in FREEDOM:
            raise ValueError(f"kernel is {kernel!r}; wanted one of {list(FREEDOM)}.")
        self.kernel = kernel
        self.x, self.y, self.lengthscales, self.signal_variance, self.noise_variance, self.inducing = _arrays(
            x, y, lengthscales, signal_variance, noise_variance, inducing
        )
        self._mean = None if mean is None else PriorMean(mean)
        _check(self)

    @classmethod
    @public_builder
    def fit(
        cls,
        x: ArrayInput,
        y: ArrayInput,
        *,
        mean: Callable | None = None,
        inducing: int | ArrayInput | None = None,
        kernel: Kernel = "squared_exponential",
    ) -> "GP":
        """The GP on these data whose hyperparameters maximise the evidence.

        The search runs eagerly and in float64. It keeps the noise large enough for the kernel matrix to be
        factored in the precision of the data, so repeated points and noise-free targets are safe.

        Args:
            x: Training inputs, `(N, d)`.
            y: Training targets, `(N, e)`. NaN is a missing target.
            mean: The prior mean, which stays as given.
            inducing: Inducing points, or how many to spread over the data. Use it past about 1,000 points.
            kernel: As for `GP`. To choose one, compare the fits' `log_evidence()`.

        Returns:
            The fitted `GP`.
        """
        x, y = _table("x", x), _table("y", y)
        if not concrete(x, y):
            raise TypeError("GP.fit needs concrete x and y. Under jit or grad, optimise gp.log_evidence().")
        unfitted = partial(
            cls, x, y, lengthscales=1, signal_variance=1, noise_variance=1, mean=mean, kernel=kernel
        )
        unfitted()  # Checks the data before points are chosen from them.
        seen = ~np.isnan(y)
        if not seen.any(axis=0).all():
            raise ValueError(f"y has only NaN in column {seen.any(axis=0).argmin()}; wanted data to fit.")
        if isinstance(inducing, Integral):
            inducing = covering_points(
                np.asarray(x)[seen.any(axis=1)], min(check_count("inducing", inducing), len(x))
            )
        start = unfitted(inducing=inducing)
        _check_size(start)
        lengthscales, signal, noise = best_hyperparameters(x, _residuals(start), start.inducing, kernel)
        return eqx.tree_at(
            lambda gp: (gp.lengthscales, gp.signal_variance, gp.noise_variance),
            start,
            (lengthscales, signal, noise),
        )

    @property
    def mean(self) -> Callable | None:
        """The prior mean function."""
        return None if self._mean is None else self._mean.function

    @public_builder
    def prepare(self) -> Posterior:
        """Factor the kernel matrix. The result has this GP's methods, each at quadratic cost or less."""
        _check(self)
        _check_size(self)
        posterior = _factor(self)
        if concrete(posterior.fit.weights) and not np.isfinite(posterior.fit.weights).all():
            dtype = posterior.scale.dtype
            raise ValueError(
                f"noise_variance is {self.noise_variance}, too small to factor the kernel matrix in {dtype}: "
                f"points repeat or nearly so. Wanted {noise_floor(len(posterior.centres), dtype):.0e} times "
                "signal_variance or more; GP.fit keeps to that."
            )
        return posterior

    @public
    def __call__(self, x: ArrayInput, u: ArrayInput | None = None) -> Float[Array, "*batch e"]:
        """The posterior mean at `x`, or at `x` followed by `u`. Leading axes are points."""
        return self.prepare()(x, u)

    @public
    def variance(self, x: ArrayInput, u: ArrayInput | None = None) -> Float[Array, "*batch e"]:
        """The posterior variance of each output of the latent function, without `noise_variance`."""
        return self.prepare().variance(x, u)

    @public
    def covariance(self, x: ArrayInput, u: ArrayInput | None = None) -> Float[Array, "*batch e P P"]:
        """The joint posterior covariance of the latent function at several points, whose mean is `gp(x, u)`.

        Args:
            x: The points, `(..., P, d)`, at most 20,000.
            u: Further columns of the points.

        Returns:
            `(..., e, P, P)`: a matrix for each output, with `variance` on its diagonal.
        """
        return self.prepare().covariance(x, u)

    @public
    def noise_cov(self, x: ArrayInput, u: ArrayInput | None = None) -> Float[Array, "*batch e e"]:
        """`variance` as a diagonal matrix: what the filters add as state-dependent noise."""
        return self.prepare().noise_cov(x, u)

    @public
    def moments(self, mean: ArrayInput, cov: ArrayInput, u: ArrayInput | None = None) -> Moments:
        """The moments of the latent function at x ~ N(mean, cov), the GP's own uncertainty included.

        They are exact, for a singular `cov` too. Only a mean function that is not affine is integrated
        numerically: by Gauss-Hermite on up to 256 points, or by cubature above five inputs.
        """
        if not isinstance(posterior := self.prepare(), SmoothPosterior):
            raise TypeError(
                f"The kernel {self.kernel!r} has no exact moments; only {SMOOTH!r} does. "
                "Use jplg.moments(gp, mean, cov, method=jplg.Unscented())."
            )
        return posterior.moments(mean, cov, u)

    @public_builder
    def draw(
        self, key: PRNGKeyArray, *, features: int = 512, frequency_key: PRNGKeyArray | None = None
    ) -> Draw:
        """One whole function from the posterior: differentiable, and linear in cost in the points asked.

        Over keys, the mean and covariance of the draws are exactly the posterior's. `jax.vmap` draws many.

        Args:
            key: Chooses the function.
            features: The number of cosines that stand for the prior. With more, draws are nearer Gaussian.
            frequency_key: Chooses their frequencies, if `key` is not to. Sharing it makes a batch of draws
                much cheaper, but the batch's variance is then right only on average over this key.
        """
        return self.prepare().draw(key, features=features, frequency_key=frequency_key)

    @public
    def log_evidence(self) -> Float[Array, ""]:
        """The log marginal likelihood of the targets; for a sparse GP, its variational lower bound."""
        posterior = self.prepare()
        count = (~jnp.isnan(self.y)).sum(axis=0, dtype=posterior.scale.dtype)
        total = (posterior.fit.log_evidence - count * jnp.log(posterior.scale)).sum()
        return jnp.where(jnp.isnan(total), -jnp.inf, total)


@jax.jit
@full_precision
def _factor(gp: GP) -> Posterior:
    dtype = jnp.result_type(gp.x, gp.y, gp.lengthscales, gp.signal_variance, gp.noise_variance)
    x = gp.x.astype(dtype)
    inducing = None if gp.inducing is None else gp.inducing.astype(dtype)
    scale, precision = jnp.sqrt(gp.signal_variance.astype(dtype)), gp.lengthscales.astype(dtype) ** -2
    residuals = _residuals(gp)
    targets = jnp.where(jnp.isnan(gp.y), jnp.nan, jnp.where(jnp.isnan(gp.y), 0, residuals) / scale)
    # On a CPU, one output after another: batched LAPACK calls that are independent can deadlock there.
    fit = in_batches(
        lambda output: condition(x, output[0], output[1], output[2], inducing, gp.kernel),
        (targets.T, precision, gp.noise_variance / scale**2),
        on_cpu=1,
        numbers=(8 + x.shape[1]) * len(x) * len(x if inducing is None else inducing),
    )
    parts = x if inducing is None else inducing, precision, scale, fit, gp._mean, gp.kernel
    if gp.kernel != SMOOTH:
        return Posterior(*parts)
    explained = fit.whitener if fit.explained is None else fit.explained @ fit.whitener
    reduction = jnp.swapaxes(fit.whitener, 1, 2) @ explained
    return SmoothPosterior(*parts, reduction)


def _residuals(gp: GP) -> Array:
    """The targets less the prior mean. Where that is NaN they are infinite, so as not to pass for missing."""
    if gp._mean is None:
        return gp.y
    prior = jax.vmap(gp._mean)(gp.x)
    return gp.y - jnp.where(jnp.isnan(prior), jnp.inf, prior)


@public_builder
def _arrays(
    x: ArrayInput,
    y: ArrayInput,
    lengthscales: ArrayInput,
    signal_variance: ArrayInput,
    noise_variance: ArrayInput,
    inducing: ArrayInput | None,
) -> tuple[Any, ...]:
    x, y = _table("x", x), _table("y", y)
    d, e, dtype = x.shape[1], y.shape[1], jnp.result_type(x, y)
    return (
        x,
        y,
        _broadcast("lengthscales", lengthscales, (e, d), dtype),
        _broadcast("signal_variance", signal_variance, (e,), dtype),
        _broadcast("noise_variance", noise_variance, (e,), dtype),
        None if inducing is None else _table("inducing", inducing),
    )


def _table(name: str, value: ArrayInput) -> Array:
    table = as_float(name, value)
    if table.ndim not in (1, 2) or table.size == 0:
        raise ValueError(
            f"{name} has shape {table.shape}; wanted (points, columns), with at least one of each."
        )
    return table.reshape(len(table), -1)


def _broadcast(name: str, value: ArrayInput, shape: tuple[int, ...], dtype: jnp.dtype) -> Array:
    array = as_float(name, value)
    if isinstance(value, int | float | list | tuple):  # plain numbers have no precision of their own
        array = array.astype(dtype)
    if array.ndim > len(shape) or any(
        a not in (1, b) for a, b in zip(array.shape[::-1], shape[::-1], strict=False)
    ):
        raise ValueError(
            f"{name} has shape {array.shape}; wanted {shape}, with one row for each column of y."
        )
    return jnp.broadcast_to(array, shape)


def _check_size(gp: GP) -> None:
    if (count := len(gp.x if gp.inducing is None else gp.inducing)) > _MOST_POINTS:
        raise ValueError(
            f"The kernel matrix would have {count:,} rows; wanted at most {_MOST_POINTS:,}. "
            "Use the sparse form, as in GP.fit(x, y, inducing=500)."
        )


@public_builder
def _check(gp: GP) -> None:
    """Shapes always, and values where they are concrete. `tree_at` and optimisers bypass the constructor."""
    (count, d), e = gp.x.shape, gp.y.shape[-1]
    shapes = {"y": (count, e), "lengthscales": (e, d), "signal_variance": (e,), "noise_variance": (e,)}
    if gp.inducing is not None:
        shapes["inducing"] = (len(gp.inducing), d)
    for name, shape in shapes.items():
        if (came := jnp.shape(getattr(gp, name))) != shape:
            raise ValueError(f"{name} has shape {came}; wanted {shape}, as x has shape {gp.x.shape}.")
    if gp._mean is not None and (came := jax.eval_shape(PriorMean.__call__, gp._mean, gp.x[0]).shape) != (e,):
        raise ValueError(f"mean returns shape {came} for one input; wanted {(e,)}, like a row of y.")

    positive = (lambda a: np.isfinite(a) & (a > 0), "finite positive numbers")
    rules: dict[str, tuple[Callable, str]] = {
        "x": (np.isfinite, "finite numbers"),
        "y": (lambda a: ~np.isinf(a), "finite numbers, or NaN where a target is missing"),
        "inducing": (np.isfinite, "finite numbers"),
        "lengthscales": positive,
        "signal_variance": positive,
        "noise_variance": (lambda a: np.isfinite(a) & (a >= 0), "finite numbers, zero or more"),
    }
    if gp.inducing is not None:
        rules["noise_variance"] = positive
    for name, (is_valid, wanted) in rules.items():
        if (value := getattr(gp, name)) is not None and concrete(value):
            value = np.asarray(value)
            if not (valid := is_valid(value)).all():
                raise ValueError(f"{name} contains {value[~valid][0]}; wanted {wanted}.")
    if concrete(residuals := _residuals(gp)) and np.isinf(residuals).any():
        raise ValueError(f"mean is not finite at row {np.isinf(residuals).any(axis=1).argmax()} of x.")
