import sys

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure

import jplg
from jplg import plot

MODEL = jplg.LDS(A=0.5, H=1, Q=1, R=1, B=2, initial_mean=0, initial_cov=1)
Y, U = np.random.default_rng(0).normal(size=(2, 3, 20, 1))


@pytest.fixture
def ax():
    return Figure().subplots()


def test_a_forecast_follows_its_readings_inside_its_band(ax):
    result = jplg.forecast(MODEL, Y[:, :15], U, steps=5)
    assert plot.forecast(result, Y[:, :15], index=1, levels=[0.95], names=["flow"], ax=ax) is ax
    readings, mean = ax.lines
    np.testing.assert_array_equal(readings.get_ydata(), Y[1, :15, 0])
    np.testing.assert_array_equal(mean.get_xydata(), np.column_stack([range(15, 20), result.mean[1, :, 0]]))
    top = result.mean[1, :, 0] + 1.959964 * np.sqrt(result.cov[1, :, 0, 0])
    assert ax.collections[0].get_paths()[0].vertices[:, 1].max() == pytest.approx(float(top.max()))
    assert ax.get_ylabel() == "flow"
    with pytest.raises(ValueError, match="index="):
        plot.forecast(result, ax=ax)


@pytest.mark.parametrize(
    "times",
    [
        np.arange(1935, 1955),
        pd.date_range("2024-05-01", periods=20),
        pd.period_range("2024-05-01", periods=20),
    ],
)
def test_a_forecast_continues_the_times_of_its_readings(ax, times):
    result = jplg.forecast(MODEL, Y[:, :15], U, steps=5)
    plot.forecast(result, Y[:, :15], index=1, times=times[:15], ax=ax)
    plot.forecast(result, Y[:, :15], index=1, times=times, ax=ax)
    np.testing.assert_array_equal(ax.lines[1].get_xydata(), ax.lines[3].get_xydata())


def test_a_forecast_shows_the_recent_past_and_what_came(ax):
    y = np.append(1000.0, Y[0, 1:15, 0])
    plot.forecast(jplg.forecast(MODEL, y, U[0], steps=5), y, held_out=Y[0, 15:18], recent=4, ax=ax)
    np.testing.assert_array_equal(ax.lines[-1].get_xydata(), np.column_stack([range(15, 18), Y[0, 15:18]]))
    assert ax.get_xlim()[0] == 11 and ax.get_ylim()[1] < 20 and len(ax.lines[0].get_ydata()) == 15


def test_a_prediction_shows_its_fit_and_residuals_their_correlation(ax):
    result = jplg.simulate(MODEL, Y, U)
    plot.prediction(result, Y, index=2, ax=ax)
    np.testing.assert_array_equal(ax.lines[1].get_ydata(), result.mean[2, :, 0])
    assert f"{result.fit[2, 0]:.1f}%" in ax.lines[1].get_label()
    check = jplg.check_residuals(MODEL, Y, U)
    stems = plot.residuals(check, ax=Figure().subplots()).containers[0]
    np.testing.assert_array_equal(stems.markerline.get_ydata(), check.autocorrelation[:, 0])


def test_a_batch_brings_its_times_and_its_names_stay_text(ax):
    name = r"sales $5 to $10 \x"
    batch = jplg.frames.from_frame(pd.DataFrame({"t": range(1935, 1950), name: Y[1, :15, 0]}), time="t")
    result = jplg.forecast(MODEL, Y[:, :15], U, steps=5)
    plot.forecast(result, batch.y, index=1, times=batch.times, names=batch.channels, ax=ax)
    np.testing.assert_array_equal(ax.lines[1].get_xdata(), range(1950, 1955))
    assert ax.get_ylabel() == name and not ax.yaxis.label.get_parse_math()


def test_responses_and_poles(ax):
    np.testing.assert_allclose(plot.impulse_response(MODEL, 4, ax=ax).lines[-1].get_ydata(), [0, 2, 1, 0.5])
    np.testing.assert_allclose(plot.step_response(MODEL, 4, ax=ax).lines[-1].get_ydata(), [0, 2, 3, 3.5])
    np.testing.assert_allclose(plot.poles(MODEL, ax=ax).lines[-1].get_xydata(), [[0.5, 0]])
    gain, _ = plot.frequency_response(MODEL, [1e-6, np.pi], ax=Figure().subplots(2))
    np.testing.assert_allclose(gain.lines[0].get_ydata(), [4, 4 / 3])
    with pytest.raises(ValueError, match="2 axes"):
        plot.frequency_response(MODEL, [1e-6, np.pi], ax=ax)


def test_a_skyline_has_one_block_for_each_element(ax):
    plot.skyline(((1, 0), (1, 1), (2, 0)), ax=ax)
    assert [tuple(block.get_center()) for block in ax.patches] == [(0, 1), (1, 1), (0, 2)]


def test_a_missing_extra_is_named_with_its_install_line(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.pyplot", None)
    with pytest.raises(ImportError, match=r'pip install "\.\[plot\]"'):
        plot.skyline(((1, 0),))


def test_durations_are_drawn_in_a_unit(ax):
    result = jplg.forecast(MODEL, Y[0, :15], U[0], steps=5)
    plot.forecast(result, Y[0, :15], times=pd.timedelta_range(0, periods=20, freq="min"), ax=ax)
    assert ax.get_xlabel() == "minutes" and 19 <= ax.get_xlim()[1] < 21


def test_the_labels_of_hourly_dates_do_not_overlap(ax):
    result = jplg.forecast(MODEL, Y[0, :15], U[0], steps=5)
    plot.forecast(result, Y[0, :15], times=pd.date_range("2024-01-01 12:00", periods=20, freq="h"), ax=ax)
    ax.figure.draw_without_rendering()
    boxes = [label.get_window_extent() for label in ax.get_xticklabels()]
    assert all(box.count_overlaps(boxes) == 1 for box in boxes)
