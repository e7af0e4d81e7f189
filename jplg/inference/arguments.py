"""Checks that the public verbs share."""

import functools
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from jplg._jax.placing import can_change
from jplg.core.backend import AnyArray, once_per_model, sample_leaves
from jplg.core.checks import ArrayInput, as_float, cast, check_count, common_dtype, concrete
from jplg.core.precision import stays_on_host
from jplg.core.pytrees import replaced
from jplg.inference.belief import Belief
from jplg.inference.data import Data, Sizes, read_data, read_floats
from jplg.inference.engine import scheme_type
from jplg.inference.weighted_beliefs import AnyBelief
from jplg.methods.base import Method, Rule
from jplg.methods.ensemble import Ensemble
from jplg.methods.extended import Extended
from jplg.methods.laplace import Laplace
from jplg.methods.options import plan_of
from jplg.methods.particles import Particles
from jplg.methods.sigma import Unscented
from jplg.models.lds import LDS, is_plain
from jplg.models.markers import Diffuse, Stationary, values
from jplg.models.nonlinear import Nonlinear
from jplg.models.regression import RegressionLDS, given_inputs
from jplg.models.state_space import LinearModel
from jplg.models.switching import Switching, regimes_of
from jplg.models.with_density import ready_made


def check_model(model: Any) -> Sizes:
    """Check a model, and say what it asks of the data."""
    if isinstance(model, Nonlinear):
        model.check()
        return Sizes(model.channels, None)
    if isinstance(model, Switching):
        model.check()
        return _common_sizes([check_model(regime) for regime in model.models])
    if not isinstance(model, LinearModel):
        raise TypeError(
            f"model must be an LDS, a PLG or a Nonlinear, or a Switching; got {type(model).__name__}."
            + " Pass its .model." * hasattr(model, "model")
        )
    return traits(model).sizes


def _common_sizes(regimes: list[Sizes]) -> Sizes:
    """A regime without inputs ignores those of the others."""
    channels, inputs = (sorted(set(sizes) - {None, 0}) for sizes in zip(*regimes, strict=True))
    for name, sizes in (("channels", channels), ("inputs", inputs)):
        if len(sizes) > 1:
            raise ValueError(f"Switching's models must have the same number of {name}, got {sizes}.")
    unasked = None if any(sizes.inputs is None for sizes in regimes) else 0
    return Sizes(next(iter(channels), None), next(iter(inputs), unasked))


def takes_input(model: Any, through: str) -> bool:
    """Whether a linear model, or a linear regime, has the trait "drives" or "feeds_through"."""
    return any(isinstance(a, LinearModel) and getattr(traits(a), through) for a in regimes_of(model))


def read_method(method: Any) -> Method | None:
    if method is not None and not isinstance(method, Method):
        hint = f" Call it: {method.__name__}(...)." if isinstance(method, type) else ""
        raise TypeError(
            "method must be None or one of Extended(), Unscented(), Cubature(), GaussHermite(order), "
            "MomentMatching(), Particles(count, key), Laplace(), Ensemble(count, key), "
            f"Iterated(...) and Gated(...); got {method!r}.{hint}"
        )
    return method


def approximation(model: Any, method: Any) -> Method | None:
    """The method to run, or None for the Kalman filter: on a linear model, every Gaussian method is that."""
    method = read_method(method)
    if isinstance(model, Nonlinear):
        if isinstance(method, Laplace) and (model.log_density is None or model.state_rotations):
            raise ValueError(
                "Laplace needs a model with a log_density, and without state_rotations. "
                "For the mode under Gaussian readings, use Iterated(Extended())."
            )
        return method or (Laplace() if ready_made(model) else Unscented())
    if isinstance(model, Switching):
        if not isinstance(plan_of(method).rule, Rule | None):
            raise ValueError(f"Switching needs a Gaussian method, got {type(method).__name__}.")
        if not all(isinstance(a, LDS) for a in model.models):
            return method or Unscented()
        # On a linear model, linearising is exact.
        return Extended() if (gate := plan_of(method).gate) is None else replaced(gate, method=Extended())
    if isinstance(model, LinearModel) and isinstance(method, Particles | Ensemble):
        check_plain(model, type(method).__name__)
        return method
    return plan_of(method).gate


def check_plain(model: Any, what: str) -> None:
    """Refuse the linear models that a `Nonlinear` one could not express."""
    if isinstance(model, Nonlinear):
        return
    if not isinstance(model, LDS) and outline(model).readout is None:
        model = jax.eval_shape(lambda: model.to_lds())
    if not isinstance(model, LDS) or model.cross_cov is not None:
        found = "an LDS with cross_cov" if isinstance(model, LDS) else f"a {type(model).__name__}"
        raise ValueError(f"{what} needs a Nonlinear model, or an LDS with independent noises; got {found}.")
    if isinstance(start := model.initial_cov, Diffuse | Stationary):
        raise ValueError(f"{what} needs an array for initial_cov, got {type(start).__name__}().")


class Traits(NamedTuple):
    """What the verbs' checks ask of a linear model.

    Attributes:
        states: How many it has.
        sizes: What it asks of the data.
        drives: Whether inputs reach the state...
        feeds_through: ...and the readings.
        correlated: Whether a belief has room for the process noise.
        steps: The length of its `PerStep` arrays.
    """

    states: int
    sizes: Sizes
    drives: bool
    feeds_through: bool
    correlated: bool
    steps: int | None


@once_per_model
def traits(model: Any) -> Traits:
    """Check a linear model, and describe it. An LDS need not be traced for that."""
    model.check()
    if isinstance(model, RegressionLDS):
        return Traits(model.dim, Sizes(*np.shape(model.coefficients)), False, True, False, None)
    if is_plain(model):
        space, correlated, steps = model, model.cross_cov is not None, model.steps
    else:
        space = outline(model)
        correlated, steps = space.correlated, space.steps
    (m, n), drive = values(space.H).shape[-2:], space.D if space.B is None else space.B
    sizes = Sizes(m, 0 if drive is None else values(drive).shape[-1])
    return Traits(n, sizes, space.B is not None, space.D is not None, correlated, steps)


def refuse_switching(model: Any, what: str) -> None:
    if isinstance(model, Switching):
        raise TypeError(f"{what} does not take a Switching model. Pass one of its .models.")


def outline(model: Any) -> Any:
    """The model's `StateSpace`, with shapes in place of arrays."""
    refuse_switching(model, "This function")
    leaves, structure = jax.tree.flatten(model)
    return _outline(structure, tuple((leaf.shape, leaf.dtype) for leaf in leaves))


@functools.lru_cache(maxsize=256)
def _outline(structure: Any, leaves: tuple[Any, ...]) -> Any:
    model = structure.unflatten([jax.ShapeDtypeStruct(*leaf) for leaf in leaves])
    return jax.eval_shape(lambda model: model.state_space(), model)


def in_precision(tree: Any, dtype: Any) -> Any:
    """Cast the float arrays of a model or belief."""
    if all(_suits(a, dtype) for a in sample_leaves(tree)):
        return tree
    return jax.tree.map(lambda a: cast(as_float("model", a), dtype) if eqx.is_inexact_array(a) else a, tree)


def _suits(array: Any, dtype: Any) -> bool:
    if isinstance(array, np.ndarray):  # A belief that goes from one float64 step to the next.
        return stays_on_host() and array.dtype == dtype and not can_change(array)
    return isinstance(array, jax.Array) and (
        (array.dtype == dtype and not array.weak_type) or array.dtype.kind in "biu"
    )


def prepare(
    model: Any,
    y: ArrayInput,
    u: ArrayInput | None,
    start: Any = None,
    ahead: int = 0,
    method: Any = None,
    on_host: bool = False,
) -> tuple[Any, Data, Any]:
    """Check the model, the data and the belief to start from, and bring them to one precision."""
    data = read_data(y, u, check_model(model), sample_leaves(model, start), ahead, on_host)
    model = given_inputs(in_precision(model, data.y.dtype), data.u)
    if density := ready_made(model):
        density.check_readings(data.y)
    if start is not None:
        check_belief("start", start, model, method)
        start = in_precision(start, data.y.dtype)
        if is_correlated(model) and concrete(start._observed) and np.any(start._observed):
            raise ValueError(
                "start must be a belief from predict, initial_belief or filter; got one from update."
            )
    return model, data, start


def is_correlated(model: Any) -> bool:
    return isinstance(model, LinearModel) and traits(model).correlated


def check_belief(name: str, belief: Any, model: Any, method: Any = None) -> None:
    if not isinstance(belief, kind := scheme_type(model, method).belief_type):
        raise TypeError(
            f"{name} must be a {kind.__name__}, such as initial_belief(model, method=method) gives; "
            f"got {type(belief).__name__}. Pass the same method to every step."
        )
    if kind is not Belief:
        wanted: Any = (getattr(method, "count", len(regimes_of(model))), model.dim)
        if (shape := jax.tree.leaves(belief)[0].shape[-2:]) != wanted:
            raise ValueError(f"{name} must hold {belief._points} of shape {wanted}, got {shape}.")
        return
    found = (belief._dim, belief._layout.rows("scale"), belief._mean.shape[-1])
    if isinstance(model, Nonlinear):
        # Each sensor may be a model of its own, so only the state has to agree.
        wanted = (model.dim, found[1], model.dim)
    else:
        known = traits(model)
        wanted = (known.states, known.sizes.channels, known.states * (1 + known.correlated))
    if found != wanted:
        describe = "{} states, {} channels and {}correlated noises".format
        found_text, wanted_text = (describe(a, b, "" if c > a else "un") for a, b, c in (found, wanted))
        raise ValueError(f"{name} belongs to a model with {found_text}, but this model has {wanted_text}.")


@once_per_model
def _steps(model: Any) -> int | None:
    return (model if isinstance(model, Nonlinear) or is_plain(model) else traits(model)).steps


def check_step(belief: AnyBelief, model: Any) -> None:
    for regime in regimes_of(model):
        given = _steps(regime)
        if given is not None and concrete(belief.step) and (step := np.max(np.asarray(belief.step))) >= given:
            raise ValueError(
                f"The belief is at step {step}, but the model's PerStep arrays have only {given} steps."
            )


def read_row(
    name: str, row: ArrayInput, width: int | None, gaps: bool, strict: bool = True
) -> Float[AnyArray, "... width"]:
    """One step's readings or inputs. A scalar is one channel."""
    array = read_floats(name, row)
    if width is not None and (array.shape[-1:] or (1,)) != (width,):
        raise ValueError(f"{name} must have shape (..., {width}), got {array.shape}.")
    if (
        strict
        and concrete(array)
        and (np.isinf(values := np.asarray(array)) | (np.isnan(values) & (not gaps))).any()
    ):
        raise ValueError(
            f"{name} must be finite{', or NaN where a reading is missing' * gaps}; got {values}."
        )
    return array if array.ndim else array[None]


def step_precision(model: Any, belief: AnyBelief, *rows: Any) -> Any:
    return common_dtype(*sample_leaves(model, belief), *rows)


def read_shape(shape: Any) -> tuple[int, ...]:
    return tuple(
        check_count("shape", size) for size in (shape if isinstance(shape, tuple | list) else (shape,))
    )


def check_key(key: Any) -> None:
    typed = isinstance(key, jax.Array) and jnp.issubdtype(key.dtype, jax.dtypes.prng_key)
    if not (key.shape == () if typed else getattr(key, "dtype", None) == np.uint32 and key.ndim == 1):
        found = f"an array of shape {key.shape}" if hasattr(key, "shape") else repr(key)
        raise TypeError(
            f"key must be one random key, such as jax.random.key(0); got {found}. For a batch, use shape."
        )
