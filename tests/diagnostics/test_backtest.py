import numpy as np
import pandas as pd
import pytest
from oracle import joint, random_arrays, random_data

import jplg
from jplg.frames import from_frame, to_frame
from jplg.structural import Constant, Noise, Regression

ARRAYS = random_arrays(0, n=2, m=2, l=1, correlated=True, offsets=True)
Y, U = random_data(1, (12, 2), gaps=0.1), random_data(2, (12, 1))


def conditional(origin, steps):
    """The readings from `origin` on, given those before, from the dense joint Gaussian."""
    mean, cov = joint(ARRAYS, 12, U)
    mean, cov, y = mean[24:], cov[24:, 24:], Y.ravel()
    past, ahead = np.flatnonzero(~np.isnan(y[: 2 * origin])), np.arange(2 * origin, 2 * (origin + steps))
    gain = cov[np.ix_(ahead, past)] @ np.linalg.inv(cov[np.ix_(past, past)])
    variance = np.diag(cov[np.ix_(ahead, ahead)] - gain @ cov[np.ix_(past, ahead)])
    return (mean[ahead] + gain @ (y - mean)[past]).reshape(steps, 2), variance.reshape(steps, 2)


def test_forecasts_and_scores_follow_their_definitions():
    result = jplg.backtest(
        jplg.LDS(**ARRAYS), [Y, Y[:10]], [U, U[:10]], steps=3, origins=2, spacing=2, period=2, level=0.5
    )
    assert result.origins.tolist() == [[7, 9], [5, 7]]
    for item, origins in enumerate(result.origins.tolist()):
        mean, variance = np.swapaxes([conditional(origin, 3) for origin in origins], 0, 1)
        np.testing.assert_allclose(result.mean[item], mean)
        np.testing.assert_allclose(np.diagonal(result.cov[item], axis1=-2, axis2=-1), variance)
        actual = np.array([Y[origin : origin + 3] for origin in origins])
        error, naive = np.abs(actual - mean), [np.nanmean(np.abs(Y[2:t] - Y[: t - 2]), 0) for t in origins]
        inside = np.where(np.isnan(error), np.nan, error < 0.6744898 * np.sqrt(variance))
        expected = error / np.array(naive)[:, None], 200 * error / (np.abs(actual) + np.abs(mean)), inside
        for found, each in zip((result.mase, result.smape, result.coverage), expected, strict=True):
            np.testing.assert_allclose(found[item], np.nanmean(each, (0, 1)))

    long = pd.concat(
        pd.DataFrame(Y[:n], columns=["p", "q"]).assign(id=k, t=range(n)) for k, n in enumerate((12, 10))
    )
    last = to_frame(result, from_frame(long, id="id", time="t")).iloc[-1]
    np.testing.assert_allclose(
        last[["id", "t", "cutoff", "ahead", "q", "q_actual"]].tolist(),
        [1, 9, 6, 3, result.mean[1, 1, 2, 1], Y[9, 1]],
    )


def test_a_coefficient_that_is_not_yet_known_spoils_only_the_forecasts_that_need_it():
    model = (Regression(diffuse=True) + Constant(0) + Noise(1)).model(inputs=2)
    y, u = np.arange(1.0, 9), np.c_[np.ones(8), np.arange(8) >= 6]
    result = jplg.backtest(model, y, u, steps=2, origins=[3, 5])
    np.testing.assert_allclose(result.mean[0, :, 0], 2)
    assert np.isinf(result.cov[1, 1, 0, 0])
    np.testing.assert_allclose(result.mase, np.mean([2, 3, 3]))


def test_too_many_origins_are_refused():
    with pytest.raises(ValueError, match="need 13 rows; the shortest series has 12"):
        jplg.backtest(jplg.LDS(**ARRAYS), [Y, Y], [U, U], steps=8, origins=5)


def test_a_backtest_prints_its_scores():
    result = jplg.backtest(jplg.LDS(**ARRAYS), Y, U, steps=3, origins=2)
    assert "3 steps from 2 origins" in str(result) and f"channel 1: MASE {result.mase[1]:.3f}" in str(result)
