"""The PLG under the verbs: values, derivatives, precision and failure."""

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from numpy.testing import assert_allclose
from plg_reference import dense_log_likelihood, dense_state, draw, paper_filter, parameters, random_system

import jplg


def test_the_filter_is_the_papers_recursion_and_the_dense_gaussian():
    system = random_system(0, kind="everything")
    plg, (y, u) = jplg.PLG.from_lds(jplg.LDS(**system)), draw(system, 12)
    result, (total, means, covs) = jplg.filter(plg, y, u), paper_filter(parameters(plg), y, u)
    assert_allclose([total, dense_log_likelihood(system, y, u)], result.log_likelihood, atol=1e-9, rtol=0)
    assert_allclose(result.mean, means, atol=1e-9)
    assert_allclose(result.cov, covs, atol=1e-9)
    assert_allclose(result.cov[-1], dense_state(system, plg.skyline, y, u)[1], atol=1e-9)


@pytest.mark.slow
@pytest.mark.parametrize(("x64", "bound"), [(True, 1e-10), (False, 1e-4)])
def test_slow_systems_keep_their_accuracy(x64, bound):
    errors = []
    for seed in range(11):
        system = random_system(seed, 8, 1, "slow")
        y, u = draw(system, 50, seed)
        with jax.enable_x64(x64):
            plg = jplg.PLG.from_lds(jplg.LDS(**system))
            errors.append(abs(float(jplg.log_likelihood(plg, y, u)) - dense_log_likelihood(system, y, u)))
        assert plg.dim == 8
    assert np.median(errors) < bound


def two_derivatives(function):
    return jax.jit(lambda t: jax.jvp(jax.value_and_grad(function), (t,), (1.0,)))


def through_the_oracle(plg, y):
    """The likelihood of what the PLG hands to the verbs, without the cost of compiling their derivatives."""
    lds = plg.to_lds()
    names = ("A", "H", "Q", "R", "cross_cov", "initial_mean", "initial_cov")
    mean, cov = oracle.joint({name: getattr(lds, name) for name in names}, len(y), xp=jnp)
    return jax.scipy.stats.multivariate_normal.logpdf(y.ravel(), mean[-y.size :], cov[-y.size :, -y.size :])


@pytest.mark.slow
def test_derivatives_pass_through_the_constructor_on_the_boundary():
    """A constant seen by two sensors. A step the other way is invalid, and gives -inf and NaN."""
    point = dict(G=[[1]], J=[[1], [1]], Sigma_eta=[[1]], C_eta=[[-0.5]], mu0=[3], Sigma0=[[2]])
    point |= dict(Sigma_adj=[[0, -0.5], [-0.5, 0]])
    turn = dict(G=[[-0.3]], J=[[0], [0.4]], Sigma_eta=[[2]], C_eta=[[0.1]], mu0=[1], Sigma0=[[1]])
    turn |= dict(Sigma_adj=[[0.1, 0.2], [0.2, 0.3]])
    y = np.random.default_rng(0).normal(size=(5, 2))

    def at(t):
        return {name: np.array(point[name], float) + t * np.array(turn[name], float) for name in point}

    found = two_derivatives(lambda t: jplg.log_likelihood(jplg.PLG(skyline=[(1, 0)], **at(t)), y))
    expected = two_derivatives(lambda t: paper_filter(at(t), y, xp=jnp)[0])
    for t in (0.0, 0.2):
        assert_allclose(found(t), expected(t), rtol=1e-7)
    assert_allclose(found(-0.4), [[-np.inf, np.nan], [np.nan, np.nan]])


@pytest.mark.slow
def test_derivatives_pass_through_from_lds_at_singular_covariances():
    """The third state is never seen, and the subspace that hides it turns with t."""
    y, A = (
        np.random.default_rng(0).normal(size=(3, 3)),
        np.array([[0.5, 0.4, 0], [-0.3, 0.8, 0], [1, 1, 0.2]]),
    )
    H, skew = np.array([[1.0, 0, 0], [2, 0, 0], [-1, 0, 0]]), np.triu(np.ones((3, 3)), 1)

    def arrays(t):
        to, back = np.eye(3) + t * skew, np.eye(3) - t * skew + t**2 * skew @ skew
        noises = dict(Q=np.diag([1.0, 0, 0]) + t * np.eye(3), R=np.diag([0.0, 1, 2]) + t * np.ones((3, 3)))
        start = dict(initial_mean=jnp.ones(3), initial_cov=np.diag([1.0, 0, 1]) + t * np.eye(3))
        return dict(A=(1 + t) * to @ A @ back, H=(H + t * H[::-1]) @ back) | noises | start

    def direct(t):
        mean, cov = oracle.joint(arrays(t), 3, xp=jnp)
        return jax.scipy.stats.multivariate_normal.logpdf(y.ravel(), mean[-9:], cov[-9:, -9:])

    def converted(t):
        return through_the_oracle(jplg.PLG.from_lds(jplg.LDS(**arrays(t)), skyline=[(1, 1), (2, 1)]), y)

    assert_allclose(two_derivatives(converted)(0.0), two_derivatives(direct)(0.0), rtol=1e-8)


def test_a_traced_model_needs_a_skyline_and_a_closed_over_one_does_not():
    lds = jplg.LDS(**random_system(0))
    with pytest.raises(ValueError, match="choosing a skyline needs its values"):
        jax.jit(jplg.PLG.from_lds)(lds)
    assert jax.eval_shape(lambda: jplg.PLG.from_lds(lds)).skyline == jplg.PLG.from_lds(lds).skyline


@pytest.mark.slow
def test_the_constructor_is_accurate_in_the_default_configuration():
    system = random_system(0, 4, 1, "slow")
    plg, (y, u) = jplg.PLG.from_lds(jplg.LDS(**system)), draw(system, 25)
    given = parameters(plg)
    with jax.enable_x64(False):
        rebuilt = jplg.PLG(skyline=plg.skyline, **given)
        assert {leaf.dtype for leaf in jax.tree.leaves(rebuilt)} == {np.dtype("float64")}
        assert_allclose(jplg.log_likelihood(rebuilt, y, u), dense_log_likelihood(system, y, u), atol=1e-3)
