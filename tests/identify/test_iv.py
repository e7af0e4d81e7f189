import numpy as np
import pytest
from known_systems import arguments, gap, plant, random_plant, simulate, true_trend, with_gaps

import jplg
from jplg.identify.iv import estimate_by_past

EVEN = ((1, 0), (1, 1), (2, 0), (2, 1))
PLANT = random_plant(3, 4, 2, 1)._replace(initial_mean=np.zeros(4))


def test_the_error_on_one_series_falls_as_one_over_root_t():
    G = true_trend(PLANT, EVEN)[0]
    series = simulate(PLANT, 6, 16_000)
    errors = [
        np.mean([np.linalg.norm(estimate_by_past(one.head(steps), EVEN)["G"] - G) for one in split(series)])
        for steps in (1000, 16_000)
    ]
    assert np.log(errors[1] / errors[0]) / np.log(16) == pytest.approx(-0.5, abs=0.15)


def split(episodes):
    return [type(episodes)(y[None], u[None]) for y, u in zip(*episodes, strict=True)]


def test_one_series_with_gaps_offsets_and_feedthrough():
    system = PLANT._replace(D=np.array([[2.0], [-1.0]]), observation_offset=np.array([100.0, -5.0]))
    y, u = with_gaps(simulate(system, 1, 4000), 0.03)
    model = jplg.iv(y[0], u[0], feedthrough=True)
    assert model.skyline == EVEN
    np.testing.assert_allclose(model.D, system.D, atol=0.08)
    assert gap(model, system, simulate(system, 1, 3000, seed=1), skip=20) < 0.015


def test_episodes_whose_means_stand_still():
    system = PLANT._replace(B=np.zeros((4, 0)), D=np.zeros((2, 0)))
    y = simulate(system, 1000, 30).y
    with pytest.raises(ValueError, match="do not move"):
        jplg.ce(y, dim=4)
    assert gap(jplg.iv(y, dim=4), system, simulate(system, 500, 30, seed=1)) < 0.003


@pytest.mark.parametrize(("n", "m", "l"), [(1, 1, 0), (2, 1, 1), (3, 2, 1), (4, 2, 0), (2, 5, 1)])
def test_the_order_of_a_generic_system(n, m, l):
    order = jplg.choose_order(*arguments(simulate(random_plant(0, n, m, l), 1000, 30)))
    assert order.dim == len(order.skyline) == n


def test_two_sensors_of_one_quantity_make_one_stack():
    oven = plant([[0.8, -0.4], [0.4, 0.8]], [[1, 0], [1, 0]])
    assert jplg.choose_order(simulate(oven, 1, 5000).y).skyline in (((1, 0), (2, 0)), ((1, 1), (2, 1)))


def test_white_noise_gets_the_smallest_model():
    assert jplg.choose_order(np.random.default_rng(0).normal(size=(2000, 3))).dim == 1


@pytest.mark.parametrize("estimator", [jplg.iv, jplg.choose_order])
def test_too_little_data(estimator):
    with pytest.raises(ValueError, match="too little data"):
        estimator(np.random.default_rng(0).normal(size=(8, 2)))
