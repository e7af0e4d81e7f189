"""What the verbs return."""

import equinox as eqx
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jplg.core.backend import AnyArray, namespace
from jplg.core.checks import full_precision
from jplg.core.moments import Moments
from jplg.core.precision import Result, survives_rounding
from jplg.core.status import nan_like
from jplg.inference.weighted_beliefs import AnyBelief


class SensorCov(eqx.Module):
    """The covariances H P Hᵀ + diag(variances) of many independent sensors, held as those parts.

    Attributes:
        unread: If given, only the entries between these readings are kept. The others are zero.
    """

    P: Float[AnyArray, "... T n n"]
    H: Float[AnyArray, "... _T m n"]
    variances: Float[AnyArray, "... _T m"]
    unread: Bool[Array, "... T m"] | None

    @property
    def size(self) -> int:
        return self.P[..., 0, 0].size * self.H.shape[-2] ** 2

    @full_precision
    def matrices(self) -> Float[AnyArray, "... T m m"]:
        xp, own = namespace(self), np.eye(self.H.shape[-2], dtype=bool)
        cov = self.H @ self.P @ self.H.mT + xp.where(own, self.variances[..., None], 0)
        unread = self.unread
        return cov if unread is None else xp.where(unread[..., None] & unread[..., None, :], cov, 0)

    @full_precision
    def diagonal(self) -> Float[AnyArray, "... T m"]:
        variances = (self.H @ self.P * self.H).sum(-1) + self.variances
        return variances if self.unread is None else namespace(self).where(self.unread, variances, 0)


def _for_each(cov: Float[AnyArray, "..."] | SensorCov | None, result: "Estimates") -> Float[AnyArray, "..."]:
    """Covariances that a batch shares are stored once, and repeated only when asked for."""
    if cov is None:
        raise ValueError("This result holds no covariances: it was computed with covariances=False.")
    cov = cov.matrices() if isinstance(cov, SensorCov) else cov
    if cov.shape[-1] != cov.shape[-2]:
        raise ValueError("An Ensemble forms no covariance matrix this large. Use the result's variance.")
    return _repeated(cov, 3, result)


def _variances(cov: Float[AnyArray, "..."] | SensorCov | None, result: "Estimates") -> Float[AnyArray, "..."]:
    """A large ensemble stores them alone, as a column."""
    cov = cov.diagonal()[..., None] if isinstance(cov, SensorCov) else cov
    if cov is not None and cov.shape[-1] == 1:
        return _repeated(cov[..., 0], 2, result)
    return _for_each(cov, result).diagonal(0, -2, -1)


def _repeated(array: Float[AnyArray, "..."], core: int, result: "Estimates") -> Float[AnyArray, "..."]:
    shape = result.mean.shape[:-2] + array.shape[-core:]
    if array.shape == shape:
        return array
    return nan_like(namespace(result.mean).broadcast_to(array, shape), result.status, result.mean)


class Estimates(Result):
    """Gaussian estimates along a trajectory.

    Attributes:
        mean: The mean at each step.
        status: 0, or the code of `Status` that says why the trajectory failed. Its estimates are then NaN.
        lengths: For a ragged list, how many rows of each item are its own. The rest are as for gaps.
    """

    mean: Float[AnyArray, "*batch T n"]
    _cov: Float[AnyArray, "... T d d"] | None
    status: Int[Array, "*batch"]
    lengths: Int[Array, "..."] | None

    @property
    def cov(self) -> Float[AnyArray, "*batch T d d"]:
        """The covariance at each step."""
        return _for_each(self._cov, self)

    @property
    def variance(self) -> Float[AnyArray, "*batch T d"]:
        """The diagonal of `cov`."""
        return _variances(self._cov, self)

    @property
    def _survives_rounding(self) -> bool:
        return survives_rounding(self.mean, self._cov)


class Forecast(Estimates):
    """The distribution of the coming observations, `(..., steps, m)`.

    Attributes:
        probability: For a `Switching` model, that of each regime at each coming step.
        collapsed: Under `Particles`, whether they collapsed while reading the data, as for `Filtered`.
    """

    probability: Float[AnyArray, "*batch T k"] | None = None
    collapsed: Bool[Array, "*batch"] | None = None


class _StateEstimates(Estimates):
    log_likelihood: Float[AnyArray, "*batch"]
    observation_mean: Float[AnyArray, "*batch T m"]
    _observation_cov: Float[AnyArray, "... T m m"] | SensorCov | None

    @property
    def observation_cov(self) -> Float[AnyArray, "*batch T m m"]:
        """The covariance that goes with `observation_mean`."""
        return _for_each(self._observation_cov, self)

    @property
    def observation_variance(self) -> Float[AnyArray, "*batch T m"]:
        """The diagonal of `observation_cov`."""
        return _variances(self._observation_cov, self)

    @property
    def _survives_rounding(self) -> bool:
        return super()._survives_rounding and survives_rounding(self.observation_mean, self._observation_cov)


class Filtered(_StateEstimates):
    """The state given the readings up to and including each step.

    For a PLG, `mean[t]` and `cov[t]` are the predictive state after `y[0..t]` and `u[0..t]`.

    Attributes:
        log_likelihood: The log density of all readings, or `-inf` if the trajectory failed.
        step_log_likelihood: The log density of each step's readings given the earlier ones.
        predicted_mean: The state before each step's readings.
        observation_mean: The prediction of `y[t]` from earlier steps.
        innovation: `y` less its prediction. NaN where the reading is missing.
        standardized_residual: The innovation whitened by the Cholesky factor of its covariance: independent
            standard normals if the model is right. NaN where the reading is missing or not scored.
        belief: The belief about the step after the last, from which a stream resumes.
        rejected: Under a `Gated` method, which readings were treated as missing.
        effective_size: Under `Particles`, the effective sample size after each step's readings.
        collapsed: Under `Particles`, whether some state was ever left with only a few distinct values.
        converged: Under `Iterated`, whether every update came within the tolerance.
        last_move: Under `Iterated`, the largest last move of any update, in standard deviations.
        probability: For a `Switching` model, that of each regime given the readings so far.

    Example:
        >>> level = jplg.LDS(A=1, H=1, Q=1, R=1, initial_mean=0, initial_cov=1)
        >>> filtered = jplg.filter(level, [2.0])
        >>> print(filtered.innovation, filtered.status)
        [[2.]] 0
    """

    step_log_likelihood: Float[AnyArray, "*batch T"]
    predicted_mean: Float[AnyArray, "*batch T n"]
    _predicted_cov: Float[AnyArray, "... T d d"] | None
    innovation: Float[AnyArray, "*batch T m"]
    standardized_residual: Float[AnyArray, "*batch T m"]
    belief: AnyBelief
    rejected: Bool[Array, "*batch T m"] | None = None
    effective_size: Float[AnyArray, "*batch T"] | None = None
    collapsed: Bool[Array, "*batch"] | None = None
    converged: Bool[Array, "*batch"] | None = None
    last_move: Float[AnyArray, "*batch"] | None = None
    probability: Float[AnyArray, "*batch T k"] | None = None

    @property
    def predicted_cov(self) -> Float[AnyArray, "*batch T d d"]:
        """The covariance that goes with `predicted_mean`."""
        return _for_each(self._predicted_cov, self)


class Smoothed(_StateEstimates):
    """The state given all the readings.

    For a PLG the state is the skyline's coming observations with later actions at zero, as in `Filtered`;
    wherever those were read, they are known exactly.

    Attributes:
        log_likelihood: The log density of all readings, or `-inf` if the trajectory failed.
        observation_mean: `y`, with estimates in place of the missing readings.
        rejected: Under a `Gated` method, which readings the filter treated as missing.
        paths: Under `Particles`, the paths that were drawn.
        collapsed: Under `Particles`, whether some state was ever left with only a few distinct values.
        converged: Under `Iterated`, whether the passes came within the tolerance.
        last_move: Under `Iterated`, the largest move in the last pass, in standard deviations.
        probability: For a `Switching` model, that of each regime given all the readings.

    Example:
        >>> level = jplg.LDS(A=1, H=1, Q=1, R=1, initial_mean=0, initial_cov=1)
        >>> print(f"{jplg.smooth(level, [2.0, None]).observation_mean[1, 0]:.1f}")
        1.0
    """

    _lag_one_cov: Float[AnyArray, "..."] | None
    rejected: Bool[Array, "*batch T m"] | None = None
    paths: Float[AnyArray, "*batch N T n"] | None = None
    collapsed: Bool[Array, "*batch"] | None = None
    converged: Bool[Array, "*batch"] | None = None
    last_move: Float[AnyArray, "*batch"] | None = None
    probability: Float[AnyArray, "*batch T k"] | None = None

    @property
    def lag_one_cov(self) -> Float[AnyArray, "*batch _ d d"]:
        """Cov[x[t + 1], x[t]] for the T - 1 pairs of steps."""
        return _for_each(self._lag_one_cov, self)


class Propagated(Estimates):
    """The distribution of the first state and of each one after it, `(..., steps + 1, n)`.

    Attributes:
        standard_error: Under `Particles`, that of `mean`.
        paths: Under `Particles`, the trajectories that were drawn.
        probability: For a `Switching` model, that of each regime.
    """

    standard_error: Float[Array, "*batch T d"] | None = None
    paths: Float[Array, "*batch N T n"] | None = None
    probability: Float[Array, "*batch T k"] | None = None


class Expectation(Result):
    """The expected utility of a trajectory.

    Attributes:
        value: The sum over its steps, or `-inf` if it failed.
        step_value: The expected utility at each step.
        status: 0, or the code of `Status` that says why it failed.
        standard_error: Under `Particles`, that of `value`.

    Example:
        >>> level = jplg.LDS(A=1, H=1, Q=1, R=1, initial_mean=0, initial_cov=1)
        >>> print(f"{jplg.expected_utility(level, jnp.square, 2).step_value[2]:.1f}")
        3.0
    """

    value: Float[Array, "*batch"]
    step_value: Float[Array, "*batch T"]
    status: Int[Array, "*batch"]
    standard_error: Float[Array, "*batch"] | None = None


class Transformed(Moments):
    """`Moments` as a method found them.

    Attributes:
        status: 0, or the code of `Status` that says why the method failed.

    Example:
        >>> print(jplg.moments(jnp.square, 1.0, 0.5).status)
        0
    """

    status: Int[Array, "*batch"] = eqx.field(kw_only=True)


class Trajectory(Result):
    """States and observations drawn from a model.

    Attributes:
        states: The states. For a PLG, the skyline's coming observations with later actions at zero.
        observations: The readings.
        status: 0, or the code of `Status` that says why the draw failed.
        lengths: For ragged inputs, how many rows of each item are its own.
        regimes: For a `Switching` model, the index of the model in force at each step.
        log_density: From `sample_posterior`, that of each path of states under the Gaussian that it was drawn
            from. It is infinite where that is singular, as with noise on only some states, and None for a
            PLG.
    """

    states: Float[Array, "*batch T n"]
    observations: Float[Array, "*batch T m"]
    status: Int[Array, "*batch"]
    lengths: Int[Array, "..."] | None = None
    regimes: Int[Array, "*batch T"] | None = None
    log_density: Float[AnyArray, "*batch"] | None = None

    @property
    def _survives_rounding(self) -> bool:
        return survives_rounding(self.states) and survives_rounding(self.observations)
