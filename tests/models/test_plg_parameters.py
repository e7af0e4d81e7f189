"""The PLG as a model: its views, Theorem 1 and the constructor. No verb of the library is used here."""

import jax
import numpy as np
import pytest
import scipy.linalg
import scipy.stats
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from plg_reference import dense_log_likelihood, dense_state, draw, paper_filter, parameters, random_system

import jplg
from jplg.models.plg import skyline as sky
from jplg.models.plg.repair import repair
from jplg.models.plg.validity import InvalidPLG

seeds = st.integers(0, 2**31)
KINDS = ["plain", "everything", "unstable", "noiseless", "known start", "uneven"]
SHAPES = [(4, 2, kind) for kind in KINDS if kind != "noiseless"]
OTHER_SHAPES = [(4, 1, "noiseless"), (4, 2, "unobservable"), (2, 4, "plain"), (4, 2, "deficient")]
SHAPES += [pytest.param(*shape, marks=pytest.mark.slow) for shape in OTHER_SHAPES]


def converted(seed=0, n=4, m=2, kind="plain", skyline=None):
    system = random_system(seed, n, m, kind)
    return system, jplg.PLG.from_lds(jplg.LDS(**system), skyline=skyline), *draw(system, 12, seed)


@pytest.mark.parametrize(("n", "m", "kind"), SHAPES)
def test_the_papers_recursion_on_the_views_is_the_dense_gaussian(n, m, kind):
    system, plg, y, u = converted(0, n, m, kind)
    total, means, covs = paper_filter(parameters(plg), y, u)
    assert plg.dim == (n - 1 if kind == "unobservable" else n)
    assert_allclose(total, dense_log_likelihood(system, y, u), atol=1e-8, rtol=0)
    assert_allclose(total, dense_log_likelihood(plg.to_lds(), y, u), atol=1e-8, rtol=0)
    for got, expected in zip((means[-1], covs[-1]), dense_state(system, plg.skyline, y, u), strict=True):
        assert_allclose(got, expected, atol=1e-8)


@settings(max_examples=60)
@given(seeds, st.sampled_from(KINDS[:3] + KINDS[4:5]))
@pytest.mark.slow
def test_the_constructor_reads_back_in_any_units(seed, kind):
    _, plg, y, u = converted(seed, kind=kind)
    given = parameters(plg) | {
        "D": np.ones((2, 1)),
        "state_offset": np.arange(4.0),
        "observation_offset": np.ones(2),
    }
    unit = 10 ** np.random.default_rng(seed).uniform(-7, 7, 2)
    z = unit[sky.channels_of(plg.skyline)]
    factors = dict(
        G=np.outer(z, 1 / z), J=np.outer(unit, 1 / z), Sigma_adj=np.outer(unit, unit), L=z[:, None]
    )
    factors |= dict(D=unit[:, None], mu0=z, state_offset=z, observation_offset=unit)
    factors = {name: factors.get(name, np.outer(z, z)) for name in given}
    rebuilt = jplg.PLG(skyline=plg.skyline, **{name: given[name] * factors[name] for name in given})
    for name, value in parameters(rebuilt).items():
        assert_allclose(value / factors[name], given[name], atol=1e-8 * np.abs(given["Sigma_eta"]).max())
    expected = paper_filter(given, y, u)[0] - len(y) * np.log(unit).sum()
    assert_allclose(dense_log_likelihood(rebuilt.to_lds(), y * unit, u), expected, rtol=1e-7)


@settings(max_examples=30)
@given(seeds, st.sampled_from(["plain", "unobservable", "uneven", "deficient"]))
def test_the_dimension_found_does_not_depend_on_units(seed, kind):
    system = random_system(seed, kind=kind)
    x, y = np.split(10 ** np.random.default_rng(seed).uniform(-7, 7, (6, 1)), [4])
    factors = dict(A=x / x.T, H=y / x.T, Q=x * x.T, R=y * y.T, initial_mean=x[:, 0], initial_cov=x * x.T, B=x)
    scaled = jplg.LDS(**{name: system[name] * factors[name] for name in system})
    heights = sorted(np.bincount(sky.channels_of(jplg.PLG.from_lds(scaled).skyline), minlength=2))
    assert heights == {"plain": [2, 2], "unobservable": [1, 2], "uneven": [1, 3], "deficient": [0, 4]}[kind]


@pytest.mark.slow
def test_any_skyline_in_any_order_gives_the_same_distribution():
    skyline = ((3, 1), (1, 0), (1, 1), (2, 1))
    system, plg, y, u = converted(skyline=skyline)
    total, means, _ = paper_filter(parameters(plg), y, u)
    assert_allclose(total, dense_log_likelihood(system, y, u), atol=1e-8, rtol=0)
    assert_allclose(means[-1], dense_state(system, skyline, y, u)[0], atol=1e-8)


@pytest.mark.slow
def test_gammas_are_causal_and_can_replace_L():
    _, plg, _, _ = converted()
    G, Gamma = np.asarray(plg.G), np.asarray(plg.Gamma)
    assert Gamma.shape == (2, 4, 1)
    assert_allclose(Gamma[:, :2], 0, atol=1e-12)
    assert_allclose(Gamma[0] + G @ Gamma[1], plg.L, atol=1e-12)
    given = {name: value for name, value in parameters(plg).items() if name != "L"}
    assert_allclose(jplg.PLG(skyline=plg.skyline, Gamma=Gamma, **given).L, plg.L, atol=1e-10)
    with pytest.raises(ValueError, match="Gamma must be 0 in the rows"):
        jplg.PLG(skyline=plg.skyline, Gamma=np.ones((2, 4, 1)), **given)


def structural(A, H, Q, R, start=2.0):
    n = len(A)
    return dict(A=A, H=[H], Q=np.diag(Q), R=[[R]], initial_mean=np.ones(n), initial_cov=start * np.eye(n))


TREND, TURN = np.array([[1.0, 1], [0, 1]]), np.array([[0.6, 0.8], [-0.8, 0.6]])
BOUNDARY = {
    "constant level": structural([[1.0]], [1.0], [0.0], 0.3),
    "known constant": structural([[1.0]], [1.0], [0.0], 0.3, start=0),
    "vague constant": structural([[1.0]], [1.0], [0.0], 0.3, start=1e4),
    "explosive": structural([[1.2]], [1.0], [0.0], 0.3),
    "random walk": structural([[1.0]], [1.0], [0.7], 0.0),
    "white noise": structural([[0.0]], [1.0], [0.0], 1.0, start=0),
    "straight line": structural(TREND, [1.0, 0], [0.0, 0], 0.3),
    "fixed drift": structural(TREND, [1.0, 0], [0.1, 0], 0.3),
    "sinusoid": structural(TURN, [1.0, 0], [0.0, 0], 0.3),
    "level and AR": structural(np.diag([1, 0.5]), [1.0, 1], [0.0, 1], 0.3),
    "autoregression": structural([[0.5, 0.3], [1, 0]], [1.0, 0], [1.0, 0], 0.0),
    "line and season": structural(scipy.linalg.block_diag(TREND, TURN), [1.0, 0, 1, 0], [0.0, 0, 0, 0], 0.3),
    "cubic": structural(np.eye(4) + np.eye(4, k=1), [1.0, 0, 0, 0], [0.0, 0, 0, 0], 0.3, start=0.01),
}


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[pytest.mark.slow] * (len(BOUNDARY[name]["A"]) > 1)) for name in BOUNDARY],
)
def test_the_constructor_accepts_models_on_the_boundary(name):
    system = {key: np.array(value, float) for key, value in BOUNDARY[name].items()}
    plg, (y, _) = jplg.PLG.from_lds(jplg.LDS(**system)), draw(system, 12)
    rebuilt = jplg.PLG(skyline=plg.skyline, **parameters(plg))
    assert_allclose(
        dense_log_likelihood(rebuilt.to_lds(), y), dense_log_likelihood(system, y), atol=1e-7, rtol=0
    )


@pytest.mark.parametrize("theta", [0.5, 1.0, -1.0, 3.0])
def test_a_moving_average_is_a_plg_of_one_dimension(theta):
    variance = 1 + theta**2
    plg = jplg.PLG(skyline=[(1, 0)], G=0, J=1, Sigma_eta=variance, C_eta=theta, mu0=0, Sigma0=variance)
    y = np.random.default_rng(0).normal(size=(12, 1))
    cov = scipy.linalg.toeplitz([variance, theta] + [0] * 10)
    expected = scipy.stats.multivariate_normal(cov=cov).logpdf(y[:, 0])
    assert_allclose(dense_log_likelihood(plg.to_lds(), y), expected, rtol=1e-10)


@pytest.mark.parametrize("Sigma_adj", [[[0, -0.5], [-0.5, 0]], [[0.5, 0], [0, 0.5]]])
@pytest.mark.slow
def test_the_oven_with_two_thermometers(Sigma_adj):
    given = dict(G=[[0.9]], J=[[1], [1]], Sigma_eta=[[1.2]], C_eta=[[-0.45]], mu0=[3], Sigma0=[[2]])
    given = {name: np.array(value, float) for name, value in (given | {"Sigma_adj": Sigma_adj}).items()}
    plg, y = jplg.PLG(skyline=[(1, 0)], **given), np.random.default_rng(0).normal(size=(12, 2))
    assert_allclose(dense_log_likelihood(plg.to_lds(), y), paper_filter(given, y)[0], rtol=1e-10)
    for name, value in given.items():
        assert_allclose(getattr(plg, name), value, atol=1e-12)


def perturbed(seed):
    _, plg, _, _ = converted(seed)
    given, rng = parameters(plg), np.random.default_rng(seed)
    given["C_eta"] = given["C_eta"] * rng.uniform(0.8, 1.2, (4, 4))
    given["Sigma0"] = given["Sigma0"] * rng.choice([0.1, 1])
    return plg.skyline, given


def survives(given):
    try:
        paper_filter(given, np.zeros((400, 2)), np.zeros((400, 1)))
    except np.linalg.LinAlgError:
        return False
    return True


@pytest.mark.slow
def test_validity_is_what_a_long_run_of_the_recursion_finds():
    outcomes = set()
    for seed in range(40):
        skyline, given = perturbed(seed)
        try:
            jplg.PLG(skyline=skyline, **given)
            outcome = "valid"
        except InvalidPLG as error:
            outcome = str(error).split()[0]
        assert (outcome == "valid") == survives(given)
        outcomes.add(outcome)
    assert outcomes == {"valid", "Sigma0", "Sigma_eta,"}


@pytest.mark.slow
def test_repair_gives_a_valid_model_with_the_same_means():
    for seed in range(20):
        skyline, given = perturbed(seed)
        mended = parameters(repair(np.ones(2), skyline=skyline, **given))
        assert survives(mended)
        for name in given if survives(given) else ("G", "J", "L", "mu0", "Sigma_adj"):
            assert_allclose(mended[name], given[name], atol=1e-7, rtol=1e-7)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("G", lambda G: G + 0.1, "G must shift"),
        ("J", lambda J: J + 0.1, "J must read"),
        ("C_eta", np.transpose, "Is it transposed"),
        ("Sigma_eta", lambda S: S + np.eye(4), "Sigma_eta must be symmetric, and 0"),
        ("Sigma0", np.triu, "Sigma0 must be symmetric"),
        ("Sigma0", np.negative, "Sigma0 is too small"),
        ("mu0", lambda mu: mu[:3], r"mu0 must have shape \(..., 4\), got \(3,\)"),
        ("L", lambda L: L * np.nan, "L must be finite"),
    ],
)
def test_the_constructor_gives_its_reason(name, change, message):
    _, plg, _, _ = converted()
    given = parameters(plg)
    with pytest.raises(ValueError, match=message):
        jplg.PLG(skyline=plg.skyline, **given | {name: change(given[name])})


@pytest.mark.parametrize(
    ("skyline", "kind", "message"),
    [
        ([(2, 0)], "plain", r"has \(2, 0\) without \(1, 0\)"),
        ([(0, 0)], "plain", "leads count from 1"),
        ([(1, 2)], "plain", "the channels are 0 to 1"),
        ([(1, 0), (1, 0)], "plain", "more than once"),
        (sky.even_skyline(5, 2), "plain", "at most lds.dim = 4"),
        (sky.even_skyline(3, 2), "plain", "does not determine"),
        (sky.even_skyline(4, 1), "plain", "leaves out a channel"),
        (sky.even_skyline(4, 2), "uneven", "redundant"),
    ],
)
@pytest.mark.slow
def test_a_skyline_that_does_not_fit_is_refused(skyline, kind, message):
    with pytest.raises(ValueError, match=message):
        converted(kind=kind, skyline=skyline)


@pytest.mark.slow
def test_correlated_noise_with_surplus_channels_converts_only_if_it_can():
    system = random_system(0, 2, 4)
    system["R"] = system["R"] + 3 * np.eye(4)
    y, u = draw(system, 12)
    fits = system | {"cross_cov": 0.1 * system["H"].T}
    plg = jplg.PLG.from_lds(jplg.LDS(**fits))
    assert_allclose(paper_filter(parameters(plg), y, u)[0], dense_log_likelihood(fits, y, u), rtol=1e-10)
    with pytest.raises(ValueError, match="no exact PLG"):
        jplg.PLG.from_lds(jplg.LDS(**system, cross_cov=np.full((2, 4), 0.1)))


@pytest.mark.parametrize(("n", "m", "kind"), [(4, 2, "everything"), (2, 4, "plain")])
@pytest.mark.slow
def test_any_values_of_the_leaves_are_a_valid_plg(n, m, kind):
    system, plg, y, u = converted(0, n, m, kind)
    traced = jax.jit(lambda lds: jplg.PLG.from_lds(lds, skyline=plg.skyline))(jplg.LDS(**system))
    rng = np.random.default_rng(1)
    moved = jax.tree.map(lambda leaf: leaf + 0.2 * rng.normal(size=leaf.shape), traced)
    total, _, covs = paper_filter(parameters(moved), y, u)
    assert_allclose(total, dense_log_likelihood(moved.to_lds(), y, u), rtol=1e-9)
    assert_allclose(covs[-1], dense_state(moved.to_lds(), plg.skyline, y, u)[1], atol=1e-8)


@pytest.mark.slow
def test_a_batch_is_converted_and_constructed_model_by_model():
    systems = [random_system(seed) for seed in range(3)]
    batch = {name: np.stack([system[name] for system in systems]) for name in systems[0]}
    plg = jplg.PLG.from_lds(jplg.LDS(**batch | {"B": batch["B"][0]}))
    rebuilt = jplg.PLG(skyline=plg.skyline, **parameters(plg))
    assert repr(rebuilt) == f"PLG(dim=4, channels=2, inputs=1, skyline={plg.skyline}, batch=(3,))"
    assert_allclose(rebuilt.C_eta[2], converted(2)[1].C_eta, atol=1e-9)
