import re

import numpy as np
import pytest

from jplg import datasets, demo


def test_the_baseline_matches_its_published_score():
    tracks = datasets.storms().y
    train, test = [track for index, track in enumerate(tracks) if index % 4 != 3], tracks[3::4]
    score = demo.autoregression_log_likelihood(train, test) / np.concatenate(test).size
    assert score + np.log(np.concatenate(train).std(axis=0)).mean() == pytest.approx(1.3783, abs=2e-4)


@pytest.mark.slow
def test_the_demo_learns_the_storms_and_draws_them(float32, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    demo.main()
    printed = capsys.readouterr().out
    assert float(re.search(r"PLG, refined +(\S+)", printed)[1]) >= 1.37
    assert "NOAA" in printed and "Running on the native CPU kernel" in printed
    assert (tmp_path / demo.PICTURE).stat().st_size > 20_000
