import sys

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jplg
from jplg.frames import from_frame, to_frame

CLOCKS = {
    "integers": pd.Index(np.arange(8) * 5 + 1990),
    "decimals": pd.Index(np.round(np.arange(8) / 3, 3)),
    "hours": pd.date_range("2020-01-01", periods=8, freq="6h"),
    "hours over a clock change": pd.date_range("2021-03-27 22:00", periods=8, freq="h", tz="Europe/Paris"),
    "days over a clock change": pd.date_range("2021-03-25", periods=8, freq="D", tz="Europe/Paris"),
    "weeks": pd.date_range("2020-01-05", periods=8, freq="W"),
    "month starts": pd.date_range("2020-01-01", periods=8, freq="MS"),
    "month ends": pd.date_range("2020-01-31", periods=8, freq="ME"),
    "quarter ends": pd.date_range("2020-03-31", periods=8, freq="QE"),
    "years": pd.date_range("2000-01-01", periods=8, freq="YS"),
    "periods": pd.period_range("2020Q1", periods=8, freq="Q"),
    "durations": pd.timedelta_range(0, periods=8, freq="250ms"),
}
LEVEL = {"A": 1, "H": 1, "Q": 1, "R": 1, "initial_mean": 0, "initial_cov": 1}


def table():
    return pd.DataFrame(
        {"id": list("aaabb"), "t": [0, 1, 2, 5, 6], "y": [1.0, 2, 3, 4, 5], "u": [6.0, 7, 8, 9, 10]},
        index=[10, 11, 12, 13, 14],
    )


def read(frame, **options):
    return from_frame(frame, **{"id": "id", "time": "t", "y": "y", "u": "u"} | options)


@pytest.mark.parametrize("clock", CLOCKS)
def test_a_skipped_time_is_a_gap_and_labels_come_back(clock):
    times = CLOCKS[clock]
    rows = [5, 0, 4, 1, 2, 7]
    batch = from_frame(pd.DataFrame({"t": times[rows], "y": rows}), time="t")
    np.testing.assert_array_equal(batch.y[:, 0], [0, 1, 2, np.nan, 4, 5, np.nan, 7])
    labels = to_frame(batch.y, batch)["t"]
    assert list(labels[rows]) == list(times[rows])
    assert clock == "decimals" or list(labels) == list(times)


@pytest.mark.parametrize("clock", CLOCKS)
def test_a_forecast_continues_the_times(clock):
    batch = from_frame(pd.DataFrame({"t": CLOCKS[clock][:5], "y": range(5)}), time="t")
    times = to_frame(jplg.forecast(jplg.LDS(**LEVEL), batch.y, steps=3), batch)["t"]
    assert list(times) == (
        pytest.approx(list(CLOCKS[clock][5:]), abs=2e-3) if clock == "decimals" else list(CLOCKS[clock][5:])
    )


@settings(max_examples=15)
@given(st.permutations(range(5)), st.sampled_from(["Int64", "Float64", "object", "category", "string"]))
def test_order_and_dtype_do_not_matter(order, dtype):
    frame = table().assign(y=pd.array([1, None, 3, 4, 5], "Int64").astype(dtype)).iloc[list(order)]
    batch = read(frame.astype({"id": "category", "t": "Int32"}))
    assert list(batch.ids) == ["a", "b"]
    np.testing.assert_array_equal(batch.y[0], [[1], [np.nan], [3]])
    np.testing.assert_array_equal(batch.u[1], [[9], [10]])


def test_dates_may_be_text_objects_or_the_index():
    dates = pd.date_range("2020-01-01", periods=4)[[3, 0, 1]]
    for times in (dates.strftime("%Y-%m-%d"), dates.date):
        batch = from_frame(pd.DataFrame({"t": times, "y": [3, 0, 1]}), time="t")
        np.testing.assert_array_equal(batch.y[:, 0], [0, 1, np.nan, 3])
    np.testing.assert_array_equal(from_frame(pd.Series([3, 0, 1], dates)).y, batch.y)


def test_business_days_need_their_step():
    series = pd.Series(range(7), pd.bdate_range("2024-01-01", periods=7))
    assert len(from_frame(series).y) == 9
    np.testing.assert_array_equal(from_frame(series, step="B").y[:, 0], range(7))


def test_ids_may_be_several_levels_of_the_index():
    batch = read(table().assign(site=[2, 2, 1, 1, 1]).set_index(["site", "id", "t"]), id=["site", "id"])
    assert list(batch.ids) == [(1, "a"), (1, "b"), (2, "a")]
    assert list(to_frame(np.zeros((3, 2)), batch).columns) == ["site", "id", "t", "value_0"]


def test_inputs_at_a_skipped_time_are_refused_or_filled():
    skipped = table().drop(11)
    with pytest.raises(ValueError, match=r"'u' has no value at time 1 of a"):
        read(skipped)
    np.testing.assert_array_equal(read(skipped, fill_inputs="hold").u[0][:, 0], [6, 6, 8])
    np.testing.assert_array_equal(read(skipped, fill_inputs="zero").u[0][:, 0], [6, 0, 8])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"t": [0, 1, 1, 5, 6]}, "'t' has the duplicate time 1 in rows 11 and 12"),
        ({"t": [0, 1, 2.5, 5, 6]}, "'t' is unevenly spaced: row 12"),
        ({"t": [0, 10, 13, 50, 60]}, "'t' is unevenly spaced: row 12"),
        ({"t": [0, 1, None, 5, 6]}, "'t' has no time in row 12"),
        ({"t": [0, 1, "soon", 5, 6]}, "'t' must hold .* row 12 has 'soon'"),
        ({"t": [0, 1, 10**12, 5, 6]}, "'t' jumps .* row 12"),
        ({"y": [1, 2, "n/a", 4, 5]}, "'y' must hold .* row 12 has 'n/a'"),
        ({"y": [1, 2, np.inf, 4, 5]}, "'y' must hold finite .* row 12"),
        ({"y": pd.date_range("2020", periods=5)}, "'y' must hold real numbers"),
        ({"id": ["a", "a", None, "b", "b"]}, "'id' has no id in row 12"),
    ],
)
def test_faults_are_named(change, message):
    with pytest.raises(ValueError, match=message):
        read(table().assign(**change))


def test_an_unknown_column_is_named():
    with pytest.raises(ValueError, match="no column 'speed'"):
        read(table(), y="speed")


def test_results_line_up_with_each_series_alone():
    batch, model = read(table(), u=None), jplg.LDS(**LEVEL)
    states = to_frame(jplg.filter(model, batch.y), batch)
    assert list(states.columns) == ["id", "t", "state_0", "state_0_std"]
    pd.testing.assert_frame_equal(states[["id", "t"]], table()[["id", "t"]].reset_index(drop=True))
    np.testing.assert_allclose(states.iloc[3, 2:].astype(float), [2, 0.5**0.5])
    ahead = to_frame(jplg.forecast(model, batch.y, steps=2), batch)
    assert list(ahead["t"]) == [3, 4, 7, 8] and list(ahead.columns[2:]) == ["y", "y_std"]
    assert list(to_frame(jplg.log_likelihood(model, batch.y), batch).index) == ["a", "b"]
    with pytest.raises(ValueError, match="result has shape"):
        to_frame(np.zeros((3, 3, 1)), batch)


def test_a_missing_extra_is_named_with_its_install_line(monkeypatch):
    monkeypatch.setitem(sys.modules, "pandas", None)
    with pytest.raises(ImportError, match=r'pip install "\.\[frames\]"'):
        from_frame(None)
