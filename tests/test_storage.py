import io
import json
import os
import pickle
import re
import tracemalloc
import zipfile
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from plg_reference import parameters, random_system

import jplg
from jplg.structural import Level, Noise, Regression

FILES = Path(__file__).parent / "files"
OVEN = dict(
    G=0.9, J=[[1], [1]], Sigma_eta=1.2, C_eta=-0.45, mu0=3, Sigma0=2, Sigma_adj=0.5 * np.eye(2), L=0.25
)
OVEN |= dict(observation_offset=[20, 21])


def seasonal(start):
    A, R = jplg.PerStep([np.diag([1, 0.5]), np.diag([1, 0.25])]), jplg.PerStep([1, 2])
    return jplg.LDS(A=A, H=[[1, 1]], Q=np.eye(2), R=R, B=[[1], [0]], initial_mean=[3, 4], initial_cov=start)


def signal(k):
    arrays = {"A": k, "H": [[k + 1], [k + 2]], "observation_offset": [k + 3, k + 4], "Q": k + 5}
    return jplg.LDS(**arrays, R=np.zeros((2, 2)), initial_mean=k + 6, initial_cov=k + 7)


def assert_same(found, expected):
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        assert_array_equal(a, b, strict=True)


MODELS = {
    "plain": lambda: jplg.LDS(**random_system(0, kind="everything")),
    "float32 batch": lambda: jplg.LDS(
        **{k: np.stack([v, v], dtype="f") for k, v in random_system(0).items()}
    ),
    "stationary": lambda: jplg.LDS(**random_system(0) | {"initial_cov": jplg.Stationary()}),
    "diffuse": lambda: seasonal(jplg.Diffuse()),
    "partly diffuse": lambda: seasonal(jplg.Diffuse([0], 2.0)),
    "diffuse and stationary": lambda: seasonal(jplg.Diffuse([0], jplg.Stationary())),
    "counts": lambda: jplg.with_density(signal(0.5), jplg.Poisson()),
    "outliers": lambda: jplg.with_density(signal(0.5), jplg.StudentT(4, [1, 2])),
    "stacked counts": lambda: jplg.stack(
        [jplg.with_density(signal(k), jplg.NegativeBinomial(k)) for k in (0.25, 0.5)]
    ),
    "binary regression": lambda: jplg.with_density(
        (Level(0.1) + Regression() + Noise(0)).model(inputs=1), jplg.Bernoulli()
    ),
    "plg": lambda: jplg.PLG.from_lds(jplg.LDS(**random_system(0))),
    "adjusted plg": lambda: jplg.load(FILES / "oven-version-1.jplg"),
}


@pytest.mark.parametrize("name", MODELS)
def test_a_model_comes_back_exactly(name, tmp_path):
    model = MODELS[name]()
    jplg.save(str(tmp_path / "model"), model)
    assert_same(jplg.load(tmp_path / "model"), model)
    assert os.listdir(tmp_path) == ["model"]


def test_version_1_files_still_load():
    """These files are never regenerated: they stand for those that users have."""
    assert_same(jplg.load(FILES / "seasonal-version-1.jplg"), MODELS["diffuse and stationary"]())
    for name, value in parameters(jplg.load(FILES / "oven-version-1.jplg")).items():
        assert_allclose(value, OVEN[name], atol=1e-12)


def test_every_truncation_and_every_flipped_byte_is_refused_or_harmless(tmp_path):
    path, whole = tmp_path / "model", (FILES / "oven-version-1.jplg").read_bytes()
    original = jplg.load(FILES / "oven-version-1.jplg")
    for cut in range(0, len(whole), 13):
        path.write_bytes(whole[:cut])
        with pytest.raises(ValueError, match="truncated" if cut > 41 else "not a jplg model"):
            jplg.load(path)
    for place in range(0, len(whole), 3):
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 0xFF]) + whole[place + 1 :])
        try:
            assert_same(jplg.load(path), original)
        except ValueError as error:
            assert str(path) in str(error)


def edited(**changes):
    content = io.BytesIO()
    with zipfile.ZipFile(FILES / "oven-version-1.jplg") as old, zipfile.ZipFile(content, "w") as new:
        new.writestr("header.json", json.dumps(json.loads(old.read("header.json")) | changes))
        for name in old.namelist()[1:]:
            new.writestr(name, old.read(name))
    return content.getvalue()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (lambda: pickle.dumps([1]), "not a jplg model file"),
        (lambda: edited(format="other"), "not a jplg model file"),
        (lambda: edited(version=4), "version 4, which is newer"),
        (lambda: edited(skyline=[[1, 0], [2, 0]]), "does not hold a valid model"),
        (lambda: edited(model="GP"), "does not hold a valid model"),
    ],
)
def test_foreign_and_newer_files_are_refused(content, message, tmp_path):
    (tmp_path / "model").write_bytes(content())
    with pytest.raises(ValueError, match=message):
        jplg.load(tmp_path / "model")


def npy(header):
    return b"\x93NUMPY\x01\x00" + len(header).to_bytes(2, "little") + header.encode() + bytes(8)


@pytest.mark.parametrize(
    "member",
    [
        npy("{'descr': '<f8', 'fortran_order': False, 'shape': (1000000, 1000000)}"),
        npy("{'descr': '<f8', 'fortran_order': False, 'shape': (1, "),
        npy("{'descr': '|O', 'fortran_order': False, 'shape': (1, 1)}"),
        (FILES / "oven-version-1.jplg").read_bytes(),
    ],
    ids=["huge shape", "broken header", "objects", "a zip"],
)
def test_a_member_that_is_no_array_is_refused(member, tmp_path):
    with zipfile.ZipFile(FILES / "oven-version-1.jplg") as old, zipfile.ZipFile(tmp_path / "m", "w") as new:
        for name in old.namelist():
            new.writestr(name, member if name == "A.npy" else old.read(name))
    with pytest.raises(ValueError, match="damaged"):
        jplg.load(tmp_path / "m")


def test_a_large_foreign_file_is_not_read(tmp_path):
    with open(tmp_path / "film", "wb") as file:
        file.truncate(2**31)  # Sparse, so it takes no space.
    tracemalloc.start()
    with pytest.raises(ValueError, match="not a jplg model file"):
        jplg.load(tmp_path / "film")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**20


def test_a_failed_save_leaves_the_old_file_whole(tmp_path, monkeypatch):
    def fail(_):
        raise OSError("disk full")

    old = MODELS["plain"]()
    jplg.save(tmp_path / "model", old)
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(OSError, match="disk full"):
        jplg.save(tmp_path / "model", MODELS["diffuse"]())
    assert_same(jplg.load(tmp_path / "model"), old)
    assert os.listdir(tmp_path) == ["model"]


def test_only_a_linear_model_can_be_saved(tmp_path):
    with pytest.raises(TypeError, match="model must be an LDS, a PLG or a Fleet, got dict"):
        jplg.save(tmp_path / "model", {})


def test_a_wrong_compression_byte_is_damage(tmp_path):
    jplg.save(tmp_path / "model", jplg.LDS(A=1, H=1, Q=1, R=1, initial_mean=0, initial_cov=1))
    data = bytearray((tmp_path / "model").read_bytes())
    data[data.index(b"PK\x01\x02") + 10] = 14  # The directory now says that the first member is LZMA.
    (tmp_path / "model").write_bytes(data)
    with pytest.raises(ValueError, match="damaged"):
        jplg.load(tmp_path / "model")


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="no named pipes")
def test_a_named_pipe_is_not_replaced(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(ValueError, match="regular file"):
        jplg.save(tmp_path / "pipe", jplg.LDS(A=1, H=1, Q=1, R=1, initial_mean=0, initial_cov=1))
    assert (tmp_path / "pipe").is_fifo()


def test_a_file_of_version_2_opens():
    rest = {"A": 1, "H": [[1], [2]], "R": jplg.Diagonal([0.5, 0.25]), "initial_mean": 3, "initial_cov": 1}
    expected = jplg.Switching([jplg.LDS(Q=Q, **rest) for Q in (0.125, 4)], [[0.75, 0.25], [0.5, 0.5]])
    jax.tree.map(assert_array_equal, jplg.load(FILES / "regimes-version-2.jplg"), expected)


class Decay(eqx.Module):
    rate: jax.Array

    def __call__(self, x, u):
        return x - self.rate * jnp.tanh(x)


def test_leaves_that_version_0_1_wrote_open_into_a_rounded_template(float32):
    def build(k):
        rest = {"Q": k + 1, "R": jplg.Diagonal([k + 2]), "initial_mean": k + 3, "initial_cov": k + 4}
        settings = {"lengthscales": 1 + k, "signal_variance": 2 + k, "noise_variance": 1 + k}
        gp = jplg.GP(np.arange(3.0)[:, None] + k, np.full((3, 1), k), **settings)
        both = jplg.Nonlinear(f=Decay(jnp.array(k)), h=max, **rest), gp
        return jax.tree.map(lambda a: jnp.asarray(a) if eqx.is_array(a) else a, both)

    assert eqx.tree_equal(eqx.tree_deserialise_leaves(FILES / "nonlinear-0.1.0.eqx", build(0.0)), build(0.25))


def test_the_manuals_recipe_opens_the_leaves_of_a_count_model_that_version_0_1_wrote():
    page = (Path(__file__).parents[1] / "docs" / "file-format.md").read_text()
    recipe = {"eqx": eqx, "jax": jax, "np": np}
    exec(re.search(r"^def linear_part.*?^```", page, re.DOTALL | re.MULTILINE)[0].strip("`"), recipe)
    for name, variance in (("counts", True), ("outliers", False)):
        found = recipe["linear_part"](FILES / f"{name}-0.1.0.eqx", signal(0.0), variance)
        jax.tree.map(assert_array_equal, found, signal(0.25))
