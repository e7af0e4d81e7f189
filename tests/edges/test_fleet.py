import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import scipy.signal
from hypothesis import given, settings
from hypothesis import strategies as st
from statsmodels.tsa.statespace.structural import UnobservedComponents
from test_frames import CLOCKS

import jplg
from jplg.frames import fit
from jplg.structural import ARIMA, Level, Noise, Regression, Season, Trend

BANDS = ["mean", "lower_80", "upper_80", "lower_95", "upper_95"]
DAYS = pd.date_range("2024-01-01", periods=80)
WEEK = np.array([3.0, 0, -2, -4, 1, 9, -7])
KNOWN = Level(0.04) + Noise(1.0)


def shops(levels=None, seed=2):
    random, levels = np.random.default_rng(seed), levels or {"b": 105, "a": 3000, "c": -40}
    noise = random.normal(size=(2, len(levels), len(DAYS)))
    sold = np.c_[[*levels.values()]] + WEEK[DAYS.day_of_week] + noise[0] + 0.2 * noise[1].cumsum(1)
    return pd.DataFrame(
        {"shop": np.repeat([*levels], len(DAYS)), "day": np.tile(DAYS, len(levels)), "sold": sold.ravel()}
    )


TABLE = shops()
PAST, LATER = TABLE[TABLE["day"] < DAYS[60]], TABLE[TABLE["day"] >= DAYS[60]]


def fitted(table, **options):
    return fit(table, **{"id": "shop", "time": "day", "y": "sold", "progress": False} | options)


def single(values, frequency="D", **options):
    return fit(
        pd.Series(values, pd.date_range("2001", periods=len(values), freq=frequency), name="y"), **options
    )


def assert_same(one, other, steps=3, **options):
    pd.testing.assert_frame_equal(one.forecast(steps, **options), other.forecast(steps, **options), rtol=1e-8)


@pytest.fixture(scope="module")
def fleet():
    return fitted(PAST)


def test_a_forecast_is_dated_and_follows_the_calendars_season(fleet):
    table = fleet.forecast(20)
    assert list(table.columns) == ["shop", "day", *BANDS, "status"] and fleet.seasons[0] == 7
    both = table.merge(LATER)
    assert len(both) == 60 and list(fleet.ids) == list(table["shop"].unique()) == ["a", "b", "c"]
    assert (both["mean"] - both["sold"]).abs().mean() < 1.5 and set(table["status"]) == {"OK"}
    assert both["sold"].between(both["lower_95"], both["upper_95"]).mean() > 0.9
    assert (np.diff(table[["lower_95", "lower_80", "mean", "upper_80", "upper_95"]]) > 0).all()
    assert "3 series of 'sold' up to 2024-02-29" in repr(fleet)


@pytest.mark.slow
def test_intervals_and_z_are_calibrated():
    table = shops(dict.fromkeys(range(100), 100))
    fleet, later = fitted(table[table["day"] < DAYS[60]]), table[table["day"] >= DAYS[60]]
    both = fleet.forecast(20).merge(later)
    for level in (80, 95):
        covered = both["sold"].between(both[f"lower_{level}"], both[f"upper_{level}"]).mean()
        assert covered == pytest.approx(level / 100, abs=0.04)
    assert fleet.anomalies(later)["z"].std() == pytest.approx(1, abs=0.1)


def test_default_precision_loses_nothing(fleet, float32):
    assert_same(fitted(PAST), fleet)
    assert single(1e9 + np.arange(20.0) % 2).forecast(1)["mean"][0] == pytest.approx(1e9 + 0.5, abs=0.6)


def test_a_given_structure_agrees_with_statsmodels():
    y = TABLE["sold"][:80].to_numpy()
    theirs = UnobservedComponents(y, "llevel", seasonal=7, use_exact_diffuse=True).filter([1.0, 0.04, 0.01])
    theirs = theirs.get_forecast(9)
    ours = (
        fitted(PAST, structure=KNOWN + Season(7, variance=0.01))
        .update(LATER)
        .forecast(9)
        .query("shop == 'b'")
    )
    expected = np.column_stack(
        [theirs.predicted_mean, theirs.conf_int(alpha=0.2), theirs.conf_int(alpha=0.05)]
    )
    np.testing.assert_allclose(ours[BANDS], expected, rtol=1e-8)


@pytest.mark.parametrize("structure", [Trend() + Season(7), ARIMA((1, 0, 1)), ARIMA((0, 1, 1), drift=True)])
def test_a_fitted_structure_agrees_with_the_verbs(structure):
    y = PAST["sold"][:60].to_numpy()
    expected = jplg.forecast(jplg.fit(y, structure=structure).model, y, steps=4)
    table = single(y, structure=structure).forecast(4)
    np.testing.assert_allclose(table["mean"], expected.mean[:, 0], rtol=1e-5)
    np.testing.assert_allclose(
        table["upper_95"] - table["mean"], 1.959964 * expected.variance[:, 0] ** 0.5, rtol=1e-3
    )


def test_growth_with_a_growing_season_is_forecast_on_logarithms():
    air = pd.read_csv(Path(jplg.datasets.__file__).with_name("air.csv"))
    both = fit(air[:-12]).forecast(12)
    assert np.abs(both["mean"] / air.iloc[-12:, 1].to_numpy() - 1).mean() < 0.05


@pytest.mark.parametrize(
    ("values", "mean", "status"),
    [
        ([5.0] * 30, 5, "CONSTANT"),
        ([0] * 30, 0, "CONSTANT"),
        ([7.0], 7, "TOO_SHORT"),
        ([7.0, 7, np.nan], 7, "TOO_SHORT"),
        ([6.9, 7.1, 7.0], 7, "TOO_SHORT"),
        (range(30), 30, "CONSTANT"),
        (np.tile(WEEK, 5), 3, "CONSTANT"),
    ],
)
def test_every_series_gets_a_sensible_forecast(values, mean, status):
    row = single(list(values), step="D").forecast(2).iloc[0]
    assert row["mean"] == pytest.approx(mean, abs=0.05) and row["status"] == status
    assert row["lower_95"] <= row["mean"] <= row["upper_95"] <= mean + (1e-3 if status == "CONSTANT" else 7)


def test_intermittent_demand_is_forecast_near_its_rate_and_never_below_zero():
    demand = np.random.default_rng(0).poisson(0.2, (20, 80)) * 3
    table = fitted(shops(dict.fromkeys(range(20), 0)).assign(sold=demand.ravel())).forecast(14)
    assert table["mean"].mean() == pytest.approx(0.6, abs=0.15) and table["lower_95"].min() == 0


def test_no_trend_is_drawn_through_few_readings_or_one_sale():
    for values in ([5, 7, 6, 8, 5, 9], [0] * 30 + [5]):
        assert np.ptp(single(values).forecast(30)["mean"]) < 1e-9


@pytest.mark.slow
def test_one_sale_is_not_a_launch_but_several_are():
    fleet, days = single([0] * 30), pd.date_range("2001", periods=36)[30:]
    means = []
    for day in days:
        fleet = fleet.update(pd.Series([5.0], [day], name="y"))
        means.append(fleet.forecast(1)["mean"][0])
    assert means[0] == pytest.approx(5 / 31) and means[-1] > 4


@pytest.mark.slow
def test_a_slow_season_is_preferred_to_a_trend_that_follows_it():
    wave = 50 + 9 * np.sin(np.arange(173) * 2 * np.pi / 52.18)
    table = single(wave[:160] + np.random.default_rng(0).normal(size=160), "W").forecast(13)
    np.testing.assert_allclose(table["mean"], wave[160:], atol=1.5)


@pytest.mark.slow
def test_a_series_without_readings_has_no_forecast_until_it_has_one():
    empty = fitted(PAST.assign(sold=PAST["sold"].where(PAST["shop"] != "a")))
    assert empty.forecast(1)["mean"].isna().tolist() == [True, False, False]
    assert empty.update(LATER).forecast(1)["mean"][0] == pytest.approx(3000, abs=15)


@pytest.mark.slow
def test_a_day_that_is_never_read_is_forecast_near_the_rest():
    fleet = fitted(PAST[PAST["day"].dt.day_of_week < 6])
    table = fleet.update(LATER[LATER["day"].dt.day_of_week < 6]).forecast(7).query("shop == 'a'")
    widths = (table["upper_95"] - table["lower_95"]).set_axis(table["day"].dt.day_of_week)
    assert np.abs(table["mean"] - 3000).max() < 12 and widths.drop(6).max() < 10 < widths[6] < 100


@settings(max_examples=8)
@given(st.lists(st.integers(0, 3), min_size=len(LATER), max_size=len(LATER)))
def test_rows_may_arrive_in_any_order_and_in_any_pieces(pieces):
    fleet = fitted(PAST, structure=KNOWN + Season(7, variance=0))
    for piece in range(4):
        fleet = fleet.update(LATER[np.equal(pieces, piece)].iloc[::-1, ::-1])
    assert_same(fleet, fitted(TABLE, structure=KNOWN + Season(7, variance=0)))


def test_new_silent_and_late_series_meet_by_id(fleet):
    newcomer = shops({"aa": 7000}, 1)
    rows = pd.concat([LATER.query("shop == 'b'"), LATER.query("shop == 'c'")[:3], newcomer])
    table = fleet.update(rows).forecast(1).set_index("shop")
    np.testing.assert_allclose(table["mean"][["a", "aa", "b", "c"]], [3000, 7000, 105, -40], atol=13)
    assert list(table["day"]) == [DAYS[60], *[DAYS[-1] + DAYS.freq] * 2, DAYS[63]]
    pd.testing.assert_series_equal(table.loc["a"], fleet.forecast(1).set_index("shop").loc["a"])


def test_rows_that_cannot_be_used_are_reported_and_stop_nothing(fleet):
    faulty = {
        "already seen": ("a", DAYS[3], 1),
        "duplicate": ("b", DAYS[60], 1),
        "not a finite number": ("a", DAYS[-1] + DAYS.freq, "error"),
        "no id": (None, DAYS[60], 1),
        "no time": ("a", None, 1),
        "off the grid": ("c", DAYS[61] + pd.Timedelta("5h"), 1),
        "far from the rest": ("c", pd.Timestamp("2042-03-01"), 1),
        "misspelt id": ("a ", DAYS[60], 1),
    }
    rows = pd.concat([LATER, pd.DataFrame(faulty.values(), columns=LATER.columns)], ignore_index=True)
    with pytest.warns(UserWarning, match="8 of 68 rows were skipped"):
        updated = fleet.update(rows)
    assert list(updated.skipped["reason"]) == list(faulty)
    assert_same(updated, clean := fleet.update(LATER))
    assert clean.skipped.empty and list(updated.ids) == ["a", "b", "c"]
    with pytest.warns(UserWarning, match="already seen"):
        assert_same(clean.update(LATER), clean)
    assert_same(clean.update(LATER[:0]), clean)


@pytest.mark.slow
def test_an_absurd_reading_harms_only_its_own_series(fleet):
    rows = LATER.assign(sold=LATER["sold"].where(LATER["shop"] != "a", 1e308))
    table = fleet.update(rows).update(LATER.assign(day=LATER["day"] + pd.Timedelta(days=20))).forecast(1)
    assert list(fleet.update(rows).forecast(1)["status"]) == ["FAILED", "OK", "OK"]
    np.testing.assert_allclose(table["mean"][1:], [105, -40], atol=12)


@pytest.mark.slow
def test_a_series_that_outgrows_its_fit_is_fitted_again():
    start = PAST.assign(sold=PAST["sold"].where(PAST["shop"] != "a", 0)).query(
        "shop != 'b' or day > '2024-02-27'"
    )
    assert list(fitted(start).forecast(1)["status"]) == ["CONSTANT", "TOO_SHORT", "OK"]
    table = fitted(start).update(LATER).forecast(7)
    assert set(table["status"]) == {"OK"} and table["mean"][0] > 2900 and np.ptp(table["mean"][7:14]) > 10


@pytest.mark.slow
def test_a_zero_ends_the_logarithms():
    y = np.exp(np.random.default_rng(0).normal(0, 1, 40))
    zeros = pd.Series(0.0, pd.date_range("2001", periods=45)[40:], name="y")
    assert_same(single(y).update(zeros), single([*y, *zeros]))


def test_a_refit_starts_from_the_last_fit_by_id(monkeypatch):
    structure = Level() + Season(7)
    before, cold = fitted(PAST, structure=structure), fitted(TABLE.query("shop != 'a'"), structure=structure)
    monkeypatch.setattr("jplg.identify.structural.estimate._SCATTERED", None)  # A cold start needs it.
    for warm in (
        before.update(LATER).refit(),
        fitted(TABLE.query("shop != 'a'"), structure=structure, start=before),
    ):
        np.testing.assert_allclose(warm.forecast(1)[BANDS][-2:], cold.forecast(1)[BANDS], atol=0.01)


def with_prices(table):
    random = np.random.default_rng(1)
    table = table.assign(price=random.normal(20, 2, len(table)), promoted=random.random(len(table)) < 0.2)
    return table.assign(sold=table["sold"] - 3 * table["price"] + 25 * table["promoted"])


@pytest.fixture(scope="module")
def priced():
    table = with_prices(TABLE)
    past = table.loc[PAST.index].drop(index=[7, 90])
    return fitted(past, u=["price", "promoted"]), table.loc[LATER.index]


def test_future_regressors_are_matched_by_name_id_and_time(priced):
    fleet, later = priced
    table = fleet.forecast(10, future=later.sample(frac=1, random_state=0).iloc[:, ::-1])
    assert (table.merge(later).eval("mean - sold")).abs().mean() < 1.5
    shared = fleet.forecast(10, later.query("shop == 'b'").drop(columns="shop"))
    pd.testing.assert_frame_equal(shared[10:20], table[10:20])
    with pytest.warns(UserWarning, match="1 of 30 forecasts, such as 'price' at 2024-03-02.* for b"):
        lacking = fleet.forecast(10, later.drop(index=61))
    assert lacking["status"][11] == "MISSING_INPUTS" and lacking.loc[11, BANDS].isna().all()
    pd.testing.assert_frame_equal(lacking.drop(index=11), table.drop(index=11))
    for future, message in (
        (None, "future="),
        (later.drop(columns="price"), "no column 'price'"),
        (later[15:20], "lacks"),
    ):
        with pytest.raises(ValueError, match=message):
            fleet.forecast(10, future)


@pytest.mark.parametrize("daily", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_one_spike_is_one_alarm(fleet, daily):
    rows = LATER.copy()
    rows.loc[[63, 150], "sold"] += [60, -40]
    found = []
    for _, piece in rows.groupby("day") if daily else [(None, rows)]:
        found.append(fleet.anomalies(piece))
        fleet = fleet.update(piece)
    found = pd.concat(found)
    assert list(found.columns) == ["shop", "day", "actual", "expected", "z", "flag"]
    assert sorted(found.query("flag")["actual"]) == sorted(rows["sold"][[63, 150]])
    assert 0.6 < found.query("not flag")["z"].std() < 1.6
    assert fleet.anomalies(rows).query("flag")["actual"].tolist() == rows["sold"][[63, 150]].tolist()


def test_z_is_the_filters_residual_and_a_lasting_change_is_followed():
    y = np.random.default_rng(0).normal(size=200) + 30 * (np.arange(200) >= 120)
    table = pd.DataFrame({"t": range(200), "y": y})
    found = fit(table[:20], time="t", structure=Level(1.0) + Noise(1.0)).anomalies(table[20:])
    residuals = jplg.filter((Level(1.0) + Noise(1.0)).model(), y).standardized_residual
    np.testing.assert_allclose(found["z"][:101], residuals[20:121, 0], rtol=1e-8)
    assert found.query("flag")["t"].min() == 120 and found.query("flag")["t"].max() < 126


@pytest.mark.slow
def test_a_spike_is_found_in_a_series_that_began_late():
    table = TABLE.assign(sold=TABLE["sold"].where((TABLE["day"] > DAYS[25]) | (TABLE["day"] == DAYS[3])))
    rows = LATER.assign(sold=LATER["sold"] + 50 * (LATER.index == 65))
    assert list(np.flatnonzero(fitted(table.loc[PAST.index]).anomalies(rows)["flag"])) == [5]


def test_anomalies_of_constant_and_unknown_series():
    rows = pd.DataFrame({"shop": ["a", "new", "b"], "day": DAYS[60], "sold": [2, 9, 3]})
    found = fitted(PAST.assign(sold=2)).anomalies(rows)
    assert list(found["flag"]) == [False, False, True] and list(found["z"].isna()) == [False, True, False]


@pytest.mark.slow
def test_a_backtest_sees_nothing_after_each_origin():
    scores = fitted(pd.concat([TABLE, shops({"short": 1})[:3]])).backtest(5, origins=3, spacing=2)
    table, early = scores.forecasts, fitted(TABLE[TABLE["day"] <= DAYS[70]])
    for cutoff in DAYS[[70, 72, 74]]:
        expected = early.update(TABLE[TABLE["day"].between(DAYS[71], cutoff)]).forecast(5)
        own = table[table["cutoff"] == cutoff].reset_index(drop=True)
        pd.testing.assert_frame_equal(own[["shop", "day", *BANDS]], expected.drop(columns="status"))
    own, y = table.query("shop == 'b'"), TABLE["sold"][:80].to_numpy()
    naive = np.repeat([np.abs(y[7:end] - y[: end - 7]).mean() for end in (71, 73, 75)], 5)
    assert scores.by_id["mase"][1] == pytest.approx(((own["actual"] - own["mean"]).abs() / naive).mean())
    assert scores.by_id["mase"].isna().tolist() == [False] * 3 + [True]
    assert f"MASE {scores.by_id['mase'].mean():.3f}" in str(scores)


@pytest.mark.parametrize(
    ("frequency", "seasons"),
    [
        ("h", (24, 168)),
        ("30min", (48, 336)),
        ("D", (7, 365.25)),
        ("B", (5, 260.893)),
        ("W", (52.179,)),
        ("MS", (12,)),
        ("ME", (12,)),
        ("QE", (4,)),
        ("YS", ()),
    ],
)
def test_seasons_come_from_the_calendar(frequency, seasons):
    assert single([1.0, 2, 4, 3], frequency).seasons == seasons


def test_seasons_of_other_clocks():
    for times, seasons in (
        (pd.period_range("2020", periods=3, freq="M"), (12,)),
        ([2020.25, 2020.5, 2020.75], (4,)),
        ([1, 2, 3], ()),
    ):
        assert fit(pd.DataFrame({"t": times, "y": [1, 3, 2]}), time="t").seasons == seasons
    counted = fitted(PAST.assign(day=PAST.groupby("shop").cumcount()), seasons=7).forecast(7)
    assert np.ptp(counted["mean"][:7]) > 10


@pytest.mark.parametrize("clock", CLOCKS)
def test_every_clock_is_updated_saved_and_continued(clock, tmp_path):
    table = pd.DataFrame({"t": CLOCKS[clock], "y": [1.0, 3, 2, 5, 4, 6, 5, 7]})
    jplg.save(tmp_path / "fleet", fit(table[:4], time="t", structure=KNOWN))
    found = jplg.load(tmp_path / "fleet").update(table[5:7]).update(table[4:5]).forecast(1)
    assert found["t"][0] == (pytest.approx(table["t"][7], abs=2e-3) if clock == "decimals" else table["t"][7])
    assert found["mean"][0] == pytest.approx(
        jplg.forecast(KNOWN.model(), table["y"][:7].to_numpy(), steps=1).mean[0, 0]
    )


@pytest.mark.parametrize("written", ["%d/%m/%Y", "%m/%d/%y", "%Y%m%d", "serial"])
def test_an_update_is_read_as_the_first_table_was(written):
    def write(table):
        serial = (table["day"] - pd.Timestamp("1899-12-30")).dt.days
        return table.assign(day=serial if written == "serial" else table["day"].dt.strftime(written))

    fleet = fitted(write(PAST), structure=KNOWN).update(write(LATER[:1]))  # The first of March.
    assert list(fleet.forecast(1)["day"]) == [DAYS[60], DAYS[61], DAYS[60]]


def test_rows_without_times_follow_on():
    fleet = fitted(PAST.drop(columns="day"), time=None, structure=KNOWN).update(LATER)
    np.testing.assert_allclose(fleet.forecast(1)["mean"], fitted(TABLE, structure=KNOWN).forecast(1)["mean"])


IDS = {
    "text": ["007", "=A1", "Ø\x00\n"],
    "numbers": [2**62 + 1, 3, -1],
    "categories": pd.Categorical(["z", "y", "x"], ["z", "y", "x"]),
    "mixed": [1, "one", 2],
    "dates": DAYS[:3],
}


@pytest.mark.parametrize("kind", IDS)
@pytest.mark.parametrize("keys", [["shop"], ["shop", "aisle"]])
def test_ids_of_any_kind_survive_a_file_and_may_be_new(kind, keys, tmp_path):
    table = TABLE.assign(shop=pd.Series(IDS[kind]).repeat(80).array, aisle=4)
    jplg.save(tmp_path / "fleet", fitted(table[:140], id=keys, structure=KNOWN))
    found = jplg.load(tmp_path / "fleet").update(table[140:]).forecast(1)
    assert dict(zip(found["shop"], found["mean"], strict=True)) == pytest.approx(
        dict(zip(IDS[kind], [105, 3000, -40], strict=True)), abs=9
    )


@pytest.mark.slow
def test_a_saved_fleet_does_all_that_it_did(priced, tmp_path):
    fleet, later = priced
    jplg.save(tmp_path / "fleet", fleet := fleet.update(later[:5]))
    loaded = jplg.load(tmp_path / "fleet")
    for act in (lambda own: own, lambda own: own.update(later[5:9]), lambda own: own.refit()):
        assert_same(act(loaded), act(fleet), future=later)
    with np.load(tmp_path / "fleet", allow_pickle=False) as file:
        assert all(file[name].dtype.kind in "biuf" for name in file if name != "header.json")


def test_a_structure_with_given_entries_is_saved(tmp_path):
    fleet = fitted(with_prices(PAST), u="price", structure=ARIMA((2, 0, 0), ar=[np.nan, 0.1]) + Regression())
    jplg.save(tmp_path / "fleet", fleet)
    assert_same(jplg.load(tmp_path / "fleet").refit(), fleet.refit(), future=with_prices(LATER))


def test_a_fleet_of_format_3_opens():
    fleet = jplg.load(Path(__file__).parents[1] / "files" / "shops-version-3.jplg")
    both = fleet.update(LATER[:7]).forecast(7).merge(LATER)
    assert len(both) == 21 and (both["mean"] - both["sold"]).abs().mean() < 1.5


def test_polars_goes_in_and_comes_back(tmp_path):
    pl = pytest.importorskip("polars")
    fleet = fitted(PAST, structure=KNOWN)
    past, later = (pl.from_pandas(own).cast({"day": pl.Date}) for own in (PAST, LATER))
    jplg.save(tmp_path / "fleet", fitted(past, structure=KNOWN))
    loaded = jplg.load(tmp_path / "fleet")
    table = loaded.update(later).forecast(2)
    np.testing.assert_allclose(table["mean"], fleet.update(LATER).forecast(2)["mean"])
    batch = jplg.frames.from_frame(past, id="shop")
    results = [
        table,
        loaded.anomalies(later),
        loaded.backtest(2).forecasts,
        jplg.frames.to_frame(np.zeros((3, 60)), batch),
    ]
    assert all(own.schema["day"] == pl.Date and own.schema["shop"] == pl.String for own in results)
    assert jplg.frames.to_frame(np.arange(3), batch).rows() == [("a", 0), ("b", 1), ("c", 2)]


@pytest.mark.parametrize(
    ("act", "message"),
    [
        (lambda fleet: fleet.update(LATER.assign(shop=7)), "ids such as 7, but the fleet's are such as 'a'"),
        (lambda fleet: fleet.update(LATER.drop(columns="sold")), "no column 'sold'"),
        (lambda fleet: fleet.update(LATER.assign(sold="1,5")), "row 60 has '1,5'"),
        (lambda fleet: fleet.update(LATER.assign(day=3)), "times of type int64"),
        (lambda fleet: fleet.update(LATER.assign(day=LATER["day"].dt.tz_localize("UTC"))), "times of type"),
        (lambda fleet: fleet.forecast(0), "steps"),
        (lambda fleet: fleet.forecast(10**9), "limit"),
        (lambda fleet: fleet.forecast(1, LATER), "no inputs"),
        (lambda fleet: fleet.backtest(60), "need a series of over 63 rows"),
        (lambda fleet: fleet.anomalies(LATER, threshold=0), "threshold"),
        (lambda fleet: fleet.plot("z"), "such as 'a'; got 'z'"),
        (lambda fleet: fitted(PAST, structure=Level(), start=fleet), "same structure"),
        (lambda fleet: fitted(with_prices(PAST), y=None), "one column of readings"),
        (
            lambda fleet: fitted(PAST.assign(price=None), u="price"),
            "'price' has no value at time 2024-01-01.* of a",
        ),
        (
            lambda fleet: fitted(PAST.rename(columns={"shop": "status"}), id="status"),
            "column 'status' of their own",
        ),
        (lambda fleet: fitted(PAST, seasons=1), "period"),
    ],
)
def test_faults_are_named(fleet, act, message):
    with pytest.raises(ValueError, match=message):
        act(fleet)


def test_a_plot_shows_the_recent_past_the_bands_and_what_came(fleet):
    pyplot = pytest.importorskip("matplotlib.pyplot")
    with warnings.catch_warnings(action="error"):
        ax = fleet.plot("b", 7, held_out=LATER, recent=14)
    assert (ax.get_title(), ax.get_ylabel()) == ("shop b", "sold") and np.ptp(ax.get_xlim()) < 23
    assert [text.get_text() for text in ax.get_legend().get_texts()] == [
        "readings",
        "forecast",
        "80%",
        "95%",
        "held out",
    ]
    np.testing.assert_array_equal(ax.lines[-1].get_ydata(), LATER["sold"][:7])
    assert ax.collections[0].get_alpha() > 1.5 * ax.collections[1].get_alpha()
    pyplot.close(ax.figure)


@pytest.mark.slow
def test_errors_that_fade_do_not_widen_the_intervals_without_end(tmp_path):
    times, random = pd.date_range("2024", periods=5 * 168, freq="h"), np.random.default_rng(0)
    errors = scipy.signal.lfilter([1], [1, -0.8], 6 * random.normal(size=len(times)))  # Of deviation 10.
    table = pd.DataFrame({"time": times, "y": 500 + 40 * np.sin(times.hour * np.pi / 12) + errors})
    jplg.save(tmp_path / "fleet.jplg", fleet := jplg.frames.fit(table[:-3], progress=False))
    forecast = jplg.load(tmp_path / "fleet.jplg").update(table[-3:]).forecast(168)
    pd.testing.assert_frame_equal(forecast, fleet.update(table[-2:]).update(table[-3:-2]).forecast(168))
    last = forecast.iloc[-1]
    assert last["upper_95"] - last["lower_95"] == pytest.approx(2 * 1.96 * 10, rel=0.25)
    assert last["mean"] == pytest.approx(500 + 40 * np.sin(23 * np.pi / 12), abs=8)
