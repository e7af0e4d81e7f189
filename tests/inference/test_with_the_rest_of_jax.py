"""Whatever works under `jax.vmap` works inside a model, and the verbs work under JAX's strict settings."""

import chex
import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optimistix
import pytest

import jplg

slow = pytest.mark.slow
Y = np.array([[[0.3], [np.nan], [0.9]], [[0.1], [0.2], [-0.4]]])
METHODS = {
    "extended": jplg.Extended(),
    "unscented": jplg.Unscented(),
    "hermite": jplg.GaussHermite(3),
    "iterated": jplg.Iterated(jplg.Extended(), updates=2),
    "particles": jplg.Particles(20, jax.random.key(0)),
}


def solved(x, rate, adjoint=None):
    """x exp(-rate)."""
    term, options = diffrax.ODETerm(lambda t, x, _: -rate * x), {"adjoint": adjoint} if adjoint else {}
    return diffrax.diffeqsolve(term, diffrax.Bosh3(), 0, 1, 0.02, x, max_steps=64, **options).ys[0]


def found(x):
    """arcsinh(x)."""
    return optimistix.root_find(lambda z, _: jnp.sinh(z) - x, optimistix.Newton(1e-10, 1e-10), x).value


def with_solvers(rate=0.3, adjoint=None):
    return model(lambda x, u: solved(x, rate, adjoint), lambda x, u: found(eqx.error_if(x, x > 1e3, "far")))


def in_closed_form(rate=0.3):
    return model(lambda x, u: x * jnp.exp(-rate), lambda x, u: jnp.arcsinh(x))


def model(f, h):
    return jplg.Nonlinear(f=f, h=h, Q=0.1, R=0.1, initial_mean=0.2, initial_cov=0.5)


@slow
@pytest.mark.parametrize("name", METHODS)
def test_solvers_inside_f_and_h(name):
    totals = [jplg.log_likelihood(m, Y, method=METHODS[name]) for m in (with_solvers(), in_closed_form())]
    np.testing.assert_allclose(*totals, 1e-6)


@slow
@pytest.mark.parametrize(("name", "adjoint"), [("extended", diffrax.DirectAdjoint()), ("unscented", None)])
def test_gradients_through_an_ode_solver(name, adjoint):
    def gradient(f):
        def total(rate):
            return jplg.log_likelihood(
                model(lambda x, u: f(x, rate), lambda x, u: x), Y, method=METHODS[name]
            ).sum()

        return jax.grad(total)(0.3)

    np.testing.assert_allclose(
        gradient(lambda x, a: solved(x, a, adjoint)), gradient(lambda x, a: x * jnp.exp(-a)), 1e-5
    )


@slow
def test_a_gradient_of_particles_through_an_ode_solver_is_near_the_exact_one():
    """The solver compares numbers, so the user must say that it does not jump."""

    def total(rate, f, method):
        return jplg.log_likelihood(model(lambda x, u: f(x, rate), lambda x, u: x), Y, method=method).sum()

    exact = jax.grad(total)(0.3, lambda x, a: x * jnp.exp(-a), jplg.Extended())
    with pytest.raises(NotImplementedError, match='gradient="pathwise"'):
        jax.eval_shape(jax.grad(lambda a: total(a, solved, jplg.Particles(10, jax.random.key(0)))), 0.3)
    sampled = jax.grad(total)(0.3, solved, jplg.Particles(20_000, jax.random.key(0), gradient="pathwise"))
    np.testing.assert_allclose(sampled, exact, 0.1)


LEVEL = jplg.LDS(A=0.9, H=1, Q=0.1, R=0.1, initial_mean=0.2, initial_cov=0.5)


@slow
@pytest.mark.parametrize("name", [None, "unscented", "particles"])
@pytest.mark.parametrize("verb", [jplg.log_likelihood, jplg.smooth])
def test_strict_promotion_holds_through_derivatives(name, verb):
    def total(model):
        result = verb(model, Y.astype(np.float32), method=METHODS.get(name))
        return (result.mean if verb is jplg.smooth else result).sum()

    own = jax.tree.map(lambda a: a.astype(np.float32), LEVEL if name is None else in_closed_form())
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        slope = jax.eval_shape(jax.grad(total), own)
    chex.assert_trees_all_equal_shapes_and_dtypes(slope, own)


@pytest.mark.parametrize("name", [None, pytest.param("extended", marks=slow)])
def test_a_gap_does_not_trip_the_check_for_nans(name):
    own = LEVEL if name is None else in_closed_form()
    with jax.debug_nans(True):
        total = jplg.log_likelihood(own, Y, method=METHODS.get(name))
    np.testing.assert_array_equal(total, jplg.log_likelihood(own, Y, method=METHODS.get(name)))


@slow
@pytest.mark.parametrize("name", [None, "extended"])
def test_export_with_a_symbolic_batch_and_length(name):
    own = LEVEL if name is None else in_closed_form()
    total = jax.jit(lambda y: jplg.log_likelihood(own, y, method=METHODS.get(name)))
    exported = jax.export.export(total)(jax.ShapeDtypeStruct(jax.export.symbolic_shape("K, T, 1"), Y.dtype))
    np.testing.assert_allclose(exported.call(Y), total(Y), 1e-12)


@slow
@pytest.mark.parametrize("name", ["extended", "particles"])
def test_a_gradient_inside_shard_map_by_what_the_functions_close_over(name):
    def total(rate, y):
        own = model(lambda x, u: jax.nn.softplus(2 * rate * x) + jnp.ones(1), lambda x, u: jnp.sin(x))
        return jplg.log_likelihood(own, y, method=METHODS[name])

    mesh, split = jax.make_mesh((1,), ("x",), (jax.sharding.AxisType.Auto,)), jax.P("x")
    mapped = jax.shard_map(total, mesh=mesh, in_specs=split, out_specs=split)
    slopes = [jax.jit(jax.grad(lambda a, f=f: f(a, Y).sum()))(np.array([0.3])) for f in (mapped, total)]
    np.testing.assert_allclose(*slopes, 1e-9)
