import io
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
    "periods of six hours": pd.period_range("2020-01-01", periods=8, freq="6h"),
    "periods of two months": pd.period_range("2020-01", periods=8, freq="2M"),
    "the 30th": pd.DatetimeIndex([pd.Timestamp("2020-10-30") + pd.DateOffset(months=k) for k in range(8)]),
    "last business days": pd.date_range("2021-01-01", periods=8, freq="BME"),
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


def test_business_days_need_their_step_or_their_index():
    series = pd.Series(range(7), pd.bdate_range("2024-01-01", periods=7, name="t"), name="y")
    assert len(from_frame(series.reset_index()).y) == 9
    panel = pd.concat({"a": series}, names=["id"])
    for y in (
        from_frame(series.reset_index(), step="B").y,
        from_frame(series[::-1]).y,
        from_frame(panel, id="id").y[0],
    ):
        np.testing.assert_array_equal(y[:, 0], range(7))


def saved(frame, **options):
    return pd.read_csv(io.StringIO(frame.to_csv(**options)))


def ahead(batch, steps):
    return list(to_frame(jplg.forecast(jplg.LDS(**LEVEL), batch.y, steps=steps), batch).iloc[:, 0])


DAYS = pd.date_range("2020-01-01", periods=4)[[3, 1, 0]]


@pytest.mark.parametrize(
    "times", [DAYS, DAYS.date, DAYS.strftime("%Y-%m-%d"), ["2020Q4", "2020-Q2", "2020 Q1"], DAYS - DAYS[2]]
)
def test_times_are_found_wherever_they_stand(times):
    frame = pd.DataFrame({"when": times, "y": [3, 1, 0]})
    for form in (frame, frame.set_index("when"), frame.assign(k=1).set_index(["k", "when"])):
        np.testing.assert_array_equal(from_frame(form).y[:, 0], [0, 1, np.nan, 3])
    np.testing.assert_array_equal(from_frame(saved(frame), time="when").y[:, 0], [0, 1, np.nan, 3])
    np.testing.assert_array_equal(from_frame(frame, y="y", time=False).y[:, 0], [3, 1, 0])


def test_found_times_that_do_not_serve_are_refused():
    uneven = pd.DataFrame({"when": pd.to_datetime([0, 100, 200, 317], unit="s"), "y": range(4)})
    with pytest.raises(ValueError, match=r"unevenly spaced.*time=False"):
        from_frame(uneven)
    np.testing.assert_array_equal(from_frame(uneven, y="y", time=False).y[:, 0], range(4))
    with pytest.raises(ValueError, match=r"unevenly spaced.*time=False"):
        from_frame(uneven[::-1])
    with pytest.raises(ValueError, match=r"ambiguous.*format="):
        from_frame(pd.DataFrame({"day": ["03/01/2020", "02/01/2020"], "y": [1, 2]}), y="y")


@pytest.mark.parametrize(
    "dtype", ["timestamp[ms][pyarrow]", "timestamp[us, tz=UTC][pyarrow]", "date32[pyarrow]"]
)
def test_arrow_times(dtype):
    pytest.importorskip("pyarrow")
    frame = pd.DataFrame(
        {"t": pd.Series(DAYS).astype("timestamp[us][pyarrow]").astype(dtype), "y": [3, 1, 0]}
    )
    for batch in (from_frame(frame, time="t"), from_frame(frame.set_index("t"))):
        np.testing.assert_array_equal(batch.y[:, 0], [0, 1, np.nan, 3])


@pytest.mark.parametrize("digits", [3, 6, 9])
def test_rounded_times_at_30_hertz(digits):
    rows = np.delete(np.arange(90), [7, 40, 41])
    seconds = (rows / 30).round(digits)
    for times in (seconds, pd.Timestamp("2024-01-01") + pd.to_timedelta(seconds, "s")):
        batch = from_frame(pd.DataFrame({"t": times, "y": rows}), time="t")
        assert len(batch.y) == 90 and list(batch.times[0][rows]) == list(times)
        np.testing.assert_array_equal(batch.y[rows, 0], rows)


@pytest.mark.parametrize("clock", ["hours over a clock change", "days over a clock change"])
def test_zoned_times_survive_a_file(clock):
    frame = saved(pd.DataFrame({"t": CLOCKS[clock], "y": range(8)}).drop(2), index=False)
    np.testing.assert_array_equal(from_frame(frame, time="t").y[:, 0], [0, 1, np.nan, 3, 4, 5, 6, 7])


def test_a_daily_forecast_steps_over_a_skipped_hour():
    series = pd.Series(range(3), pd.date_range("2021-03-25 02:30", periods=3, tz="Europe/Paris"))
    times = ahead(from_frame(series.reset_index()), 2)
    assert [f"{time:%d %H:%M}" for time in times] == ["28 03:00", "29 02:30"]


@pytest.mark.parametrize("codes", [[20203, 20204, 20211], [2020.11, 2020.12, 2021.01]])
def test_dates_written_as_odd_numbers_are_not_counted(codes):
    with pytest.raises(ValueError, match=r"dates written as numbers.*to_datetime"):
        from_frame(pd.DataFrame({"t": codes, "y": range(3)}), time="t")


NOTATIONS = {
    "D": [
        "%d/%m/%Y",
        "%m/%d/%Y",
        "%d.%m.%y",
        "%m-%d-%y",
        "%d %b %Y",
        "%B %d, %Y",
        "%d-%b-%y",
        "%Y/%m/%d",
        "%Y%m%d",
        "%Y%j",
        "serial",
    ],
    "MS": ["%d/%m/%Y", "%m/%d/%Y", "%b-%y", "%B %Y", "%m/%Y", "%Y-%m", "%Y%m", "serial"],
    "W-MON": ["%G-W%V", "%GW%V", "%G-%V", "%G%V", "%G-W%V-%u", "serial"],
    "h": ["%d/%m/%Y %H:%M", "%m/%d/%Y %I:%M %p", "%Y%m%d%H", "serial"],
}


@pytest.mark.parametrize(("step", "written"), [(step, own) for step in NOTATIONS for own in NOTATIONS[step]])
def test_ordinary_notations_give_the_clean_result(step, written):
    dates = pd.date_range("2020-12-21", periods=70, freq=step).delete(5)
    serial = np.round((dates - pd.Timestamp("1899-12-30")) / pd.Timedelta(days=1), 5)
    frame = pd.DataFrame({"date": serial if written == "serial" else dates.strftime(written), "y": range(69)})
    batch = from_frame(saved(frame.sample(frac=1, random_state=0), index=False), time="date")
    assert list(batch.times[0].delete(5)) == list(dates)
    np.testing.assert_array_equal(batch.y[:, 0], np.insert(np.arange(69.0), 5, np.nan))


def test_years_of_two_digits_run_on_through_a_century():
    dates = pd.date_range("1955", "2020", freq="QS")
    for written in ("%b-%y", "%d %b %y"):
        assert list(from_frame(pd.DataFrame({"t": dates.strftime(written), "y": 1})).times[0]) == list(dates)


@pytest.mark.parametrize("first", [30000, 200090, 20200000])
def test_counts_are_not_taken_for_dates(first):
    assert ahead(from_frame(pd.DataFrame({"t": first + np.arange(99), "y": 1}), time="t"), 1) == [first + 99]


@pytest.mark.parametrize("odd", ["now", "01/13/2024", "Jan 5", "10:30"])
def test_a_date_in_another_notation_is_not_guessed(odd):
    days = [*pd.date_range("2024-01-13", periods=30).strftime("%d/%m/%Y"), odd]
    with pytest.raises(ValueError, match=f"row 30 has '{odd}'"):
        from_frame(pd.DataFrame({"t": days, "y": 1}), time="t")


def test_numbers_that_only_might_be_dates_need_a_step():
    frame = pd.DataFrame({"t": [202210, 202211, 202212], "y": range(3)})
    with pytest.raises(ValueError, match="%Y%m"):
        from_frame(frame, time="t")
    assert ahead(from_frame(frame, time="t", step=1), 1) == [202213]


def test_a_mistyped_year_is_refused_and_a_real_gap_can_be_kept():
    frame = pd.DataFrame({"t": ["2024-01-01", "2024-01-02", "2042-01-03", "2024-01-04"], "y": range(4)})
    with pytest.raises(ValueError, match=r"2042-01-03 .* row 2.*max_gap=6573"):
        from_frame(frame, time="t")
    assert len(from_frame(frame, time="t", max_gap=6573).y) == 6578


def test_ids_spelled_in_several_ways_are_reported():
    with pytest.raises(ValueError, match=r"\['a', 'a '\]"):
        read(table().assign(id=["a", "a ", "a", "b", "b"]))
    with pytest.warns(UserWarning, match=r"\['A', 'a'\]"):
        read(table().assign(id=list("aaaAA")))


def test_row_numbers_and_blank_rows_and_columns_are_not_data():
    frame = pd.read_csv(io.StringIO("t,y,\n0,1,\n,,\n1,2,\n,,\n"))
    np.testing.assert_array_equal(from_frame(frame, time="t").y, [[1], [2]])
    assert from_frame(saved(table()), id="id", time="t").channels == ("y", "u")


@pytest.mark.parametrize(
    ("text", "cure"),
    [
        ("t;y\n0;1.5\n1;2.5\n", "sep=';'"),
        ("t;y\n2024-01-01;1\n2024-01-02;2\n", "sep=';'"),
        ("When,What,\nt,x,y\n0,1,2\n1,2,3\n", "skiprows="),
        ("t;y\n0;1,5\n1;2,5\n", "sep=';'.*decimal=','"),
        ('t,y\n0,"1,5"\n1,"2,5"\n', "decimal=','"),
        ('t,y\n0,"1,500.5"\n1,2\n', "thousands=','"),
        ("Flows,\nt,y\n0,1\n1,2\n", "skiprows="),
        ("Flows\nt,y\n0,1\n1,2\n", "skiprows="),
        ("t,y\n0,-\n1,2\n", "na_values="),
    ],
)
@pytest.mark.parametrize("names", [{}, {"time": "t", "y": "y"}])
def test_a_misread_file_is_refused_with_the_cure(text, cure, names):
    with pytest.raises(ValueError, match=cure):
        from_frame(pd.read_csv(io.StringIO(text)), **names)


def test_a_column_that_was_hardly_meant_as_a_channel_is_named():
    log = pd.DataFrame({"time": [45352.5, 45352.25, 45352.0], "y": [1, 2, 3]})
    with pytest.raises(ValueError, match="pass time='time'"):
        from_frame(log)
    assert from_frame(log, time=False).channels == ("time", "y")
    with pytest.raises(ValueError, match=r"'note' .* 'checked'.*y="):
        from_frame(log.assign(note=["checked", None, "wet"]), time="time")
    with pytest.raises(ValueError, match="skipinitialspace"):
        from_frame(pd.read_csv(io.StringIO("t, y\n0, 1\n1, 2\n")), y="y")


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


def test_daily_times_whose_offset_changes():
    days = pd.date_range("2024-03-29 09:00", periods=5, freq="D", tz="Europe/Paris")
    batch = from_frame(pd.DataFrame({"when": [day.isoformat() for day in days], "y": range(5)}))
    np.testing.assert_array_equal(batch.y[:, 0], range(5))


def test_a_day_without_a_midnight_is_read_back():
    days = pd.date_range("2018-10-28", periods=6, freq="D", tz="America/Sao_Paulo")
    table = pd.DataFrame(
        {"y": np.arange(10.0)}, days.append(pd.DatetimeIndex(ahead(from_frame(pd.Series(0.0, days)), 4)))
    )
    assert table.index.hour.tolist() == [0] * 7 + [1, 0, 0]
    np.testing.assert_array_equal(from_frame(table).y[:, 0], range(10))


def test_a_step_finer_than_the_unit_of_the_times():
    seconds = pd.date_range("2024-01-01", periods=3, freq="s").as_unit("s")
    batch = from_frame(pd.Series([1.0, 2.0, 3.0], seconds), step="500ms")
    assert len(batch.y) == 5 and ahead(batch, 1) == [seconds[-1] + pd.Timedelta("500ms")]


def test_the_order_of_day_and_month_is_not_assumed():
    with pytest.raises(ValueError, match=r"1/10/2024 may be 01 October 2024 .* or 10 January 2024"):
        from_frame(pd.DataFrame({"day": ["1/10/2024", "1/11/2024", "1/12/2024"], "y": range(3)}), time="day")


def test_days_are_not_taken_for_years():
    with pytest.raises(ValueError, match=r"ambiguous.*year first"):
        from_frame(pd.DataFrame({"t": pd.date_range("2024", periods=20).strftime("%y-%m-%d"), "y": 1}))


def test_what_is_not_a_table_is_named():
    with pytest.raises(TypeError, match="pandas or polars; got dict"):
        from_frame({"y": [1, 2]})
