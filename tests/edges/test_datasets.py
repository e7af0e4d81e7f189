import numpy as np

from jplg import datasets


def test_storms_are_whole_tracks_in_order():
    storms = datasets.storms()
    lengths = [len(track) for track in storms.y]
    assert (len(lengths), min(lengths), max(lengths), sum(lengths)) == (397, 3, 96, 11677)
    assert list(storms.labels) == sorted(storms.labels)
    first = storms.y[storms.labels.index("2000-AL012000")]
    np.testing.assert_array_equal(first[:2], [[21.0, -93.0, 25, 1008], [20.9, -92.8, 25, 1009]])
    assert "NOAA" in storms.credit


def test_nile_matches_the_published_series():
    nile = datasets.nile()
    assert nile.y.shape == (100, 1)
    assert (nile.labels[0], nile.labels[-1], nile.y.sum()) == ("1871", "1970", 91935)
    assert "Cobb" in nile.credit
