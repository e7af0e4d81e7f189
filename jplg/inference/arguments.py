"""Checks that the public verbs share."""

import functools
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jplg.core.checks import ArrayInput, as_float, cast, check_count, common_dtype, concrete
from jplg.inference.belief import Belief, ParticleBelief
from jplg.inference.data import Data, Sizes, read_data, warn_if_coarse
from jplg.inference.schemes.system import channels, noise_deviation, steps_given
from jplg.methods.base import Method
from jplg.methods.options import plan_of
from jplg.methods.particles import Particles
from jplg.methods.sigma import Unscented
from jplg.models.lds import LDS
from jplg.models.markers import Diffuse, Stationary, values
from jplg.models.nonlinear import Nonlinear
from jplg.models.regression import RegressionLDS, given_inputs
from jplg.models.state_space import LinearModel


def check_model(model: Any) -> Sizes:
    """Check a model, and say what it asks of the data."""
    if isinstance(model, Nonlinear):
        model.check()
        return Sizes(model.channels, None)
    if not isinstance(model, LinearModel):
        raise TypeError(f"model must be an LDS, a PLG or a Nonlinear, got {type(model).__name__}.")
    model.check()
    if isinstance(model, RegressionLDS):
        return Sizes(*np.shape(model.coefficients))
    space = outline(model)
    drive = space.D if space.B is None else space.B
    return Sizes(channels(space), 0 if drive is None else values(drive).shape[-1])


def read_method(method: Any) -> Method | None:
    if method is not None and not isinstance(method, Method):
        hint = f" Call it: {method.__name__}(...)." if isinstance(method, type) else ""
        raise TypeError(
            "method must be None or one of Extended(), Unscented(), Cubature(), GaussHermite(order), "
            f"MomentMatching(), Particles(count, key), Iterated(...) and Gated(...); got {method!r}.{hint}"
        )
    return method


def approximation(model: Any, method: Any) -> Method | None:
    """The method to run, or None for the Kalman filter: on a linear model, every Gaussian method is that."""
    method = read_method(method)
    if isinstance(model, Nonlinear):
        return method or Unscented()
    if not isinstance(model, LinearModel) or not (isinstance(method, Particles) or plan_of(method).gate):
        return None
    check_plain(model, "Particles" if isinstance(method, Particles) else "Gated")
    return method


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


def outline(model: LinearModel) -> Any:
    """The model's `StateSpace`, with shapes in place of arrays."""
    leaves, structure = jax.tree.flatten(model)
    return _outline(structure, tuple((leaf.shape, leaf.dtype) for leaf in leaves))


@functools.lru_cache(maxsize=256)
def _outline(structure: Any, leaves: tuple[Any, ...]) -> Any:
    model = structure.unflatten([jax.ShapeDtypeStruct(*leaf) for leaf in leaves])
    return jax.eval_shape(lambda model: model.state_space(), model)


def in_precision(tree: Any, dtype: Any) -> Any:
    """Cast the float arrays of a model or belief."""
    return jax.tree.map(lambda a: cast(as_float("model", a), dtype) if eqx.is_inexact_array(a) else a, tree)


def prepare(
    model: Any, y: ArrayInput, u: ArrayInput | None, start: Any = None, ahead: int = 0, method: Any = None
) -> tuple[Any, Data, Any]:
    """Check the model, the data and the belief to start from, and bring them to one precision."""
    data = read_data(y, u, check_model(model), (model, start), ahead)
    model = given_inputs(in_precision(model, data.y.dtype), data.u)
    if start is not None:
        check_belief("start", start, model, method)
        start = in_precision(start, data.y.dtype)
        if is_correlated(model) and concrete(start._observed) and np.any(start._observed):
            raise ValueError(
                "start must be a belief from predict, initial_belief or filter; got one from update."
            )
    if isinstance(model, LinearModel) and data.y.dtype == jnp.float32 and concrete(model, data.y):
        with jax.ensure_compile_time_eval():
            warn_if_coarse(data.y, noise_deviation(model))
    return model, data, start


def is_correlated(model: Any) -> bool:
    return isinstance(model, LinearModel) and outline(model).correlated


def check_belief(name: str, belief: Any, model: Any, method: Any = None) -> None:
    kind = ParticleBelief if isinstance(method, Particles) else Belief
    if not isinstance(belief, kind):
        raise TypeError(
            f"{name} must be a {kind.__name__}, such as initial_belief(model, method=method) gives; "
            f"got {type(belief).__name__}. Pass the same method to every step."
        )
    if isinstance(belief, ParticleBelief):
        if (shape := belief.particles.shape[-2:]) != (method.count, model.dim):
            raise ValueError(f"{name} must hold particles of shape {(method.count, model.dim)}, got {shape}.")
        return
    found = (belief._dim, belief._scale.shape[-1], belief._mean.shape[-1])
    if isinstance(model, Nonlinear):
        # Each sensor may be a model of its own, so only the state has to agree.
        wanted = (model.dim, found[1], model.dim)
    else:
        space = outline(model)
        n = values(space.A).shape[-1]
        wanted = (n, channels(space), 2 * n if space.correlated else n)
    if found != wanted:
        describe = "{} states, {} channels and {}correlated noises".format
        found_text, wanted_text = (describe(a, b, "" if c > a else "un") for a, b, c in (found, wanted))
        raise ValueError(f"{name} belongs to a model with {found_text}, but this model has {wanted_text}.")


def check_step(belief: Belief | ParticleBelief, model: Any) -> None:
    given = model.steps if isinstance(model, Nonlinear) else steps_given(outline(model))
    if given is not None and concrete(belief.step) and (step := np.max(np.asarray(belief.step))) >= given:
        raise ValueError(
            f"The belief is at step {step}, but the model's PerStep arrays have only {given} steps."
        )


def read_row(
    name: str, row: ArrayInput, width: int | None, gaps: bool, strict: bool = True
) -> Float[Array, "... width"]:
    """One step's readings or inputs. A scalar is one channel."""
    array = as_float(name, row)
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
    return jnp.atleast_1d(array)


def step_precision(model: Any, belief: Belief | ParticleBelief, *rows: Any) -> Any:
    return common_dtype(*jax.tree.leaves((model, belief)), *rows)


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
