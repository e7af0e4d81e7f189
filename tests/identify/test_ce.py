import warnings

import jax
import numpy as np
import pytest
from known_systems import arguments, gap, plant, random_plant, simulate, true_trend, with_gaps

import jplg
from jplg.identify.ce import estimate_by_means
from jplg.identify.episodes import Episodes

EVEN = ((1, 0), (1, 1), (2, 0), (2, 1))
PLANT = random_plant(3, 4, 2, 1)
HELD_OUT = simulate(PLANT, 500, 30, seed=1)
# The second channel sees a mode of its own, so its stack is one high and the first channel's is three.
UNEVEN = plant(
    [[0.6, -0.7, 0, 0], [0.7, 0.6, 0, 0], [0, 0, -0.8, 0], [0, 0, 0, 0.9]],
    [[1, 0, 1, 0.5], [0, 0, 0, 1]],
    [[1], [0.3], [-1], [0.7]],
    start=[3, -2, 4, 3],
)
OVEN = plant([[0.8, -0.4], [0.4, 0.8]], [[1, 0], [1, 0]], [[0.5], [1]], start=[4, -3])
SHAPES = {
    "scalar": (random_plant(0, 2, 1), ((1, 0), (2, 0))),
    "even with actions": (PLANT, EVEN),
    "uneven with actions": (UNEVEN, ((1, 0), (1, 1), (2, 0), (3, 0))),
    "more channels than states": (random_plant(1, 2, 4), ((1, 0), (1, 2))),
    "two thermometers": (OVEN, ((1, 0), (2, 0))),
}


def true_moments(system, skyline):
    """The remaining parameters of an LDS without cross_cov, from the noise that Z has yet to receive."""
    power = np.linalg.matrix_power

    def phi(first, second):
        (a, c), (b, d) = max(first, second), min(first, second)
        spread = sum(
            (power(system.A, i) @ system.Q @ power(system.A, i).T for i in range(b - 1)), 0 * system.Q
        )
        return system.H[c] @ power(system.A, a - b) @ spread @ system.H[d] + (a == b) * system.R[c, d]

    later = [(lead + 1, channel) for lead, channel in skyline]
    Phi, Psi, Phi2 = (
        np.array([[phi(p, q) for q in columns] for p in rows])
        for rows, columns in ((skyline, skyline), (skyline, later), (later, later))
    )
    M = np.array([system.H[channel] @ power(system.A, lead - 1) for lead, channel in skyline])
    G, J = true_trend(system, skyline)[0], system.H @ np.linalg.inv(M)
    return {
        "J": J,
        "mu0": M @ system.initial_mean,
        "Sigma0": M @ system.initial_cov @ M.T + Phi,
        "C_eta": Psi - Phi @ G.T,
        "Sigma_eta": Phi2 - G @ Psi - Psi.T @ G.T + G @ Phi @ G.T,
        "Sigma_adj": system.R - J @ Phi @ J.T,
    }


@pytest.mark.parametrize("shape", SHAPES)
def test_the_error_of_every_parameter_falls_as_one_over_root_k(shape):
    system, skyline = SHAPES[shape]
    truth = dict(zip("GL", true_trend(system, skyline), strict=True)) | true_moments(system, skyline)
    counts, errors = (250, 16_000), []
    for count in counts:
        estimates = [estimate_by_means(simulate(system, count, 16, seed), skyline)[0] for seed in range(8)]
        names = [name for name in truth if estimates[0].get(name) is not None]
        errors.append([np.sqrt(np.mean([(e[name] - truth[name]) ** 2 for e in estimates])) for name in names])
    few, many = np.array(errors)
    estimated = few > 1e-12
    slopes = np.log(many[estimated] / few[estimated]) / np.log(counts[1] / counts[0])
    np.testing.assert_allclose(slopes, -0.5, atol=0.2)
    assert slopes.mean() == pytest.approx(-0.5, abs=0.1)


def test_the_model_reads_back_the_papers_parameters_and_predicts_well():
    model = jplg.ce(*arguments(simulate(PLANT, 10_000, 30)), dim=4)
    assert model.skyline == EVEN
    G, L = true_trend(PLANT, EVEN)
    for name, value in ({"G": G, "L": L} | true_moments(PLANT, EVEN)).items():
        np.testing.assert_allclose(getattr(model, name), value, atol=0.05 * max(1, np.abs(value).max()))
    assert gap(model, PLANT, HELD_OUT) < 1e-3


@pytest.mark.parametrize(
    ("shape", "heights"),
    [("two thermometers", [0, 2]), ("uneven with actions", [1, 3])],
)
@pytest.mark.slow
def test_a_dimension_alone_finds_the_skyline(shape, heights):
    system, skyline = SHAPES[shape]
    model = jplg.ce(*arguments(simulate(system, 5000, 25)), dim=len(skyline))
    assert sorted(np.bincount([channel for _, channel in model.skyline], minlength=2)) == heights
    assert gap(model, system, simulate(system, 500, 25, seed=1)) < 0.003


def test_units_and_offsets_do_not_matter():
    y, u = simulate(PLANT, 2000, 30)
    scale, offset = np.array([1e-4, 1e5]), np.array([3.0, -1e7])
    plain, changed = jplg.ce(y, u, dim=4), jplg.ce(y * scale + offset, 50 * u + 7, dim=4)
    expected = jplg.log_likelihood(plain, y[:5], u[:5]) - 30 * np.log(scale).sum()
    actual = jplg.log_likelihood(changed, y[:5] * scale + offset, 50 * u[:5] + 7)
    np.testing.assert_allclose(actual, expected, rtol=1e-7)


def test_ragged_episodes_with_gaps_and_some_far_too_short():
    y, u = with_gaps(simulate(PLANT, 4000, 30), 0.05)
    lengths = np.random.default_rng(0).integers(1, 31, len(y))
    ragged = ([episode[:length] for episode, length in zip(array, lengths, strict=True)] for array in (y, u))
    assert gap(jplg.ce(*ragged, dim=4), PLANT, HELD_OUT) < 0.01


def test_the_shortest_episodes_that_the_theorem_allows():
    system, skyline = SHAPES["scalar"]
    y = simulate(system, 50_000, 4).y
    estimate, doubt = estimate_by_means(Episodes(y, y[..., :0]), skyline)
    np.testing.assert_allclose(estimate["G"], true_trend(system, skyline)[0], atol=0.03)
    assert "assumed none" in doubt
    with pytest.raises(ValueError, match=r"too short.*4 steps.*jplg\.fit"):
        jplg.ce(y[:, :3], dim=2)


@pytest.mark.slow
def test_an_invalid_estimate_is_repaired_with_a_warning():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model = jplg.ce(*arguments(simulate(PLANT, 7, 30)), skyline=EVEN)
    assert any("was repaired" in str(warning.message) for warning in caught)
    assert gap(model, PLANT, HELD_OUT) < 3


def test_actions_whose_mean_stands_still_get_a_warning():
    y, u = simulate(PLANT._replace(B=0 * PLANT.B), 2000, 30)
    with pytest.warns(UserWarning, match="fewer directions"):
        jplg.ce(y, np.random.default_rng(0).normal(size=u.shape), skyline=EVEN)


def test_float32_data_far_from_zero(float32):
    system = PLANT._replace(observation_offset=np.array([3e4, -1e3]))
    model = jplg.ce(*map(np.float32, arguments(simulate(system, 5000, 30))), dim=4)
    assert not jax.config.jax_enable_x64
    assert {leaf.dtype for leaf in jax.tree.leaves(model)} == {np.dtype("float32")}
    assert gap(model, system, simulate(system, 500, 30, seed=1)) < 0.002


Y = simulate(random_plant(3, 4, 2), 300, 30).y


@pytest.mark.parametrize(
    ("y", "options", "error", "message"),
    [
        (Y[:4], {"dim": 4}, ValueError, r"too few episodes.*jplg\.fit"),
        (Y[0], {"dim": 2}, ValueError, "too few episodes"),
        (Y[:, :5], {"dim": 4}, ValueError, "too short"),
        (
            Y - Y[::-1] * (-1) ** np.arange(300)[:, None, None] - Y.mean(0),
            {"dim": 4},
            ValueError,
            "do not move",
        ),
        (Y * [1, 0] + 2, {"dim": 4}, ValueError, "Channel 1 of y is constant"),
        (Y * [np.nan, 1], {"dim": 4}, ValueError, "Channel 0 of y is missing"),
        (Y[..., [0, 1, 0]], {"dim": 4}, ValueError, "Channel 2 of y duplicates"),
        (np.where(np.arange(30)[:, None] % 2, np.nan, Y), {"dim": 4}, ValueError, "too many gaps"),
        (Y, {}, TypeError, "dim or skyline"),
        (Y, {"dim": 0}, ValueError, "dim must be at least 1"),
        (Y, {"dim": 3, "skyline": EVEN}, ValueError, "dim is 3"),
        (Y, {"skyline": ((1, 2),)}, ValueError, "channels are 0 to 1"),
    ],
)
def test_data_that_ce_cannot_learn_from(y, options, error, message):
    with pytest.raises(error, match=message):
        jplg.ce(y, **options)


def test_tracing_is_refused():
    with pytest.raises(TypeError, match="outside jit"):
        jax.jit(lambda y: jplg.ce(y, dim=2))(Y)
