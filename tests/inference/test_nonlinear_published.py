"""Published tables, and a real robot."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jplg

DT = 0.01
PENDULUM = jplg.Nonlinear(
    f=lambda x, u: jnp.array([x[0] + DT * x[1], x[1] - 9.81 * DT * jnp.sin(x[0])]),
    h=lambda x, u: jnp.sin(x[:1]),
    Q=0.01 * np.array([[DT**3 / 3, DT**2 / 2], [DT**2 / 2, DT]]),
    R=0.1,
    initial_mean=np.zeros(2),
    initial_cov=np.eye(2),
)


def table(folder, name):
    return np.genfromtxt(folder / name, delimiter=",", names=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "published"),
    [
        (jplg.Extended(), (0.168308590612, 0.057446202495)),
        (jplg.Unscented(1, 0, 1), (0.095243921259, 0.036617555415)),
        (jplg.Cubature(), (0.114196603138, 0.040646242296)),
        (jplg.GaussHermite(5), (0.099806242192, 0.037101819786)),
        (jplg.Iterated(jplg.Extended(), updates=10, passes=11), (0.165475164721, 0.034636044190)),
        (jplg.Iterated(jplg.GaussHermite(3), updates=10, passes=11), (0.140557664587, 0.034733224044)),
    ],
    ids=["extended", "unscented", "cubature", "hermite", "iterated", "posterior"],
)
def test_pendulum(reference_data, method, published):
    """Särkkä and Svensson, Bayesian Filtering and Smoothing (2023). They predict first: a leading gap."""
    data = table(reference_data, "pendulum.csv")
    y = np.append(np.nan, data["y"])
    angles = (verb(PENDULUM, y, method=method).mean[1:, 0] for verb in (jplg.filter, jplg.smooth))
    errors = [np.sqrt(np.mean((angle - data["angle"]) ** 2)) for angle in angles]
    np.testing.assert_allclose(errors, published, rtol=0, atol=1e-8)


@pytest.mark.parametrize(
    ("method", "wanted"),
    [
        (jplg.GaussHermite(12), (0.9663111, 0.0640744, 0.0025684)),
        (jplg.Extended(), (1, 0.0685389, 0.0004)),
        (jplg.Unscented(), (0.9663137, 0.0639682, 0.0026695)),
        (jplg.Cubature(), (0.9661202, 0.0654639, 0.0015478)),
    ],
    ids=["truth", "extended", "unscented", "cubature"],
)
def test_polar_to_cartesian(method, wanted):
    found = jplg.moments(
        lambda p: p[0] * jnp.array([jnp.cos(p[1]), jnp.sin(p[1])]),
        [1, np.pi / 2],
        np.diag([0.02, np.radians(15)]) ** 2,
        method=method,
    )
    np.testing.assert_allclose([found.mean[1], *np.diag(found.cov)], wanted, rtol=0, atol=6e-8)


def grow(x, u):
    return x / 2 + 25 * x / (1 + x**2)


def grow_moments(mean, cov, u):
    """The rational function has no closed form, but a fine trapezium rule is exact to rounding."""
    z = jnp.linspace(-9, 9, 721)
    weights, steps = jax.nn.softmax(-(z**2) / 2), jnp.sqrt(cov[0, 0]) * z
    values = grow(mean + steps, u)
    centred = values - weights @ values
    return weights @ values, weights @ centred**2, weights @ (steps * centred)


def sine(rate):
    def moments(mean, cov, u):
        a, b = rate * mean[0], rate**2 * cov[0, 0]
        first = 5 * jnp.exp(-b / 2) * jnp.sin(a)
        second = 12.5 * (1 - jnp.exp(-2 * b) * jnp.cos(2 * a))
        return first, second - first**2, 5 * rate * cov * jnp.exp(-b / 2) * jnp.cos(a)

    return jplg.WithMoments(lambda x, u: 5 * jnp.sin(rate * x), moments)


GROWTH = {
    "extended": (jplg.Extended(), (3.63, 3060), (2.18, 1.7e6)),
    "unscented": (jplg.Unscented(1, 0, 2), (10.56, 26.3), (20.9, 1070)),
    "cubature": (jplg.Cubature(), (9.22, 228), (4.98, 4.7e4)),
    "exact": (jplg.MomentMatching(), (2.83, 1.97), (1.04, 0.48)),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", GROWTH)
def test_growth_model(name):
    """One step, in the settings of Deisenroth and others (2012, then 2009). The figures are Monte Carlo's."""
    method, *wanted = GROWTH[name]
    rng, found = np.random.default_rng(0), []
    for rate, deviation, starts in ((1, 0.2, np.linspace(-3, 3, 100)), (2, 0.01, np.linspace(-10, 10, 200))):
        noise = rng.normal(size=(3, 2000, len(starts)))
        x = grow(starts + 0.5 * noise[0], None) + 0.2 * noise[1]
        y = 5 * np.sin(rate * x) + deviation * noise[2]
        f = jplg.WithMoments(grow, grow_moments)
        model = jplg.Nonlinear(
            f=f, h=sine(rate), Q=0.04, R=deviation**2, initial_mean=starts[:, None], initial_cov=0.25
        )
        prior = jplg.predict(model, jplg.initial_belief(model), method=method)
        belief, _ = jplg.update(model, prior, y[..., None], method=method)
        error, variance = np.asarray(belief.mean[..., 0]) - x, np.asarray(belief.cov[..., 0, 0])
        surprise = (error**2 / variance + np.log(2 * np.pi * variance)) / 2
        found.append((np.sqrt((error**2).mean(0)).mean(), surprise.mean()))
    np.testing.assert_allclose(found, wanted, rtol=0.04)


@pytest.mark.slow
def test_robot_with_its_outliers(reference_data):
    """UTIAS MRCLAM (Leung and others, 2011), data set 6, robot 3."""
    track, seen, marks = (
        table(reference_data, f"mrclam_{name}.csv") for name in ("track", "measurements", "landmarks")
    )
    places = np.c_[marks["x"], marks["y"]][np.searchsorted(marks["landmark"], seen["landmark"])]
    y = jplg.by_step(seen["step"], np.c_[seen["range"], seen["bearing"]], len(track))
    u = np.c_[track["v"], track["omega"], jplg.by_step(seen["step"], places, len(track), fill=places[0])]

    def sight(x, u):
        dx, dy = (u[2:].reshape(-1, 2) - x[:2]).T
        return jnp.stack([jnp.hypot(dx, dy), jnp.arctan2(dy, dx) - x[2]], 1).ravel()

    model = jplg.Nonlinear(
        f=lambda x, u: x + 0.1 * jnp.array([u[0] * jnp.cos(x[2]), u[0] * jnp.sin(x[2]), u[1]]),
        h=sight,
        Q=np.diag([0.005, 0.005, 0.02]) ** 2,
        R=np.diag([0.15, 0.03] * (y.shape[1] // 2)) ** 2,
        initial_mean=[track[name][0] for name in ("x", "y", "theta")],
        initial_cov=0.01**2 * np.eye(3),
        state_angles=[2],
        observation_angles=range(1, y.shape[1], 2),
    )

    def error(result):
        return np.sqrt(((result.mean[:, :2] - np.c_[track["x"], track["y"]]) ** 2).sum(1).mean())

    gated = jplg.filter(model, y, u, method=jplg.Gated(jplg.Extended(), sizes=2))
    plain = jplg.filter(model, y, u, method=jplg.Extended())
    assert error(gated) <= 0.28 < 0.45 < error(plain)
    gross = (
        jplg.by_step(seen["step"], np.isin(np.arange(len(seen)), [1089, 1092, 1095, 1098]), len(track)) == 1
    )
    assert np.asarray(gated.rejected)[:, ::2][gross].all()
