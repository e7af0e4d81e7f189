"""Problems on which other filters return NaN or a wrong number, against answers computed to 60 digits.

The gradient is that of the log-likelihood under A (1 + θ0 W), H (1 + θ1 W), Q e^θ2, R e^θ3 and
initial_cov e^θ4 at θ = 0, with W = cos(1 + arange(size)) in the shape of the matrix that it multiplies.
"""

import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jplg

CASES = {
    path.stem: json.loads(path.read_text()) for path in sorted(Path(__file__).parents[1].glob("cases/*.json"))
}
TOLERANCES = {
    "float64": {"log_likelihood": 1e-6, "mean": 1e-4, "cov": 1e-4, "gradient": 1e-4},
    "float32": {"log_likelihood": 1e-3, "mean": 0.05, "cov": 0.01, "gradient": 0.01},
}
BATCH = 200


def perturbed(theta, arrays):
    def waved(matrix, amount):
        return matrix * (
            1 + amount * np.cos(1 + np.arange(matrix.size)).reshape(matrix.shape).astype(matrix.dtype)
        )

    scaled = {
        name: arrays[name] * jnp.exp(t) for name, t in zip(("Q", "R", "initial_cov"), theta[2:], strict=True)
    }
    return jplg.LDS(
        **arrays | scaled | {"A": waved(arrays["A"], theta[0]), "H": waved(arrays["H"], theta[1])}
    )


@jax.jit
def answers(arrays, y, u):
    """For a batch, the last trajectory's answers."""

    def mean_log_likelihood(theta):
        return jplg.log_likelihood(perturbed(theta, arrays), y, u).mean()

    log_likelihood, gradient = jax.value_and_grad(mean_log_likelihood)(jnp.zeros(5, y.dtype))
    filtered, smoothed = (verb(jplg.LDS(**arrays), y, u) for verb in (jplg.filter, jplg.smooth))
    last = (-1,) * (y.ndim - 2)
    return {
        "log_likelihood": jnp.array(
            [log_likelihood, filtered.log_likelihood[last], smoothed.log_likelihood[last]]
        ),
        "gradient": gradient,
        "final_filtered": (filtered.mean[last][-1], filtered.cov[last][-1]),
        "first_smoothed": (smoothed.mean[last][0], smoothed.cov[last][0]),
    }


def settings():
    for name, case in CASES.items():
        # Cases of the two commonest shapes share a compilation.
        common = (
            len(case["y"]) == 30
            and len(case["model"]["A"]) == 2
            and len(case["y"][0]) <= 2
            and "u" not in case
        )
        for dtype in TOLERANCES if case["float32"] else ["float64"]:
            for batch in (False, True):
                marks = () if common and not batch else pytest.mark.slow
                yield pytest.param(name, dtype, batch, marks=marks, id=f"{name}-{dtype}{'-batch' * batch}")


@pytest.mark.parametrize(("name", "dtype", "batch"), list(settings()))
def test_hard_case(name, dtype, batch):
    case = CASES[name]
    arrays = {key: np.array(value, dtype) for key, value in case["model"].items()}
    y, u = np.array(case["y"], dtype), np.array(case["u"], dtype) if "u" in case else None
    found = answers(arrays, np.tile(y, (BATCH, 1, 1)) if batch else y, u)
    assert {leaf.dtype for leaf in jax.tree.leaves(found)} == {np.dtype(dtype)}
    check(name, dtype, found)


def check(name, dtype, found):
    case, tolerance, found = CASES[name], TOLERANCES[dtype], jax.device_get(found)
    for key in ("log_likelihood", "gradient"):
        expected = np.array(case["expected"][key])
        assert (np.abs(found[key] - expected) <= tolerance[key] * np.maximum(1, np.abs(expected))).all(), (
            name,
            key,
        )
    for key in ("final_filtered", "first_smoothed"):
        mean, cov = (np.array(case["expected"][f"{key}_{part}"]) for part in ("mean", "cov"))
        known = max(1e-3, 0.01 * np.sqrt(np.diag(case["model"]["Q"]).max()))
        deviation = np.sqrt(np.abs(np.diag(cov)))
        # A state is known exactly if its deviation is below the spacing of the numbers that hold it.
        deviation = np.where(
            deviation > np.maximum(1e-20, np.spacing(np.abs(mean).astype(dtype))), deviation, known
        )
        assert (np.abs(found[key][0] - mean) <= tolerance["mean"] * deviation).all(), (name, key)
        assert (np.abs(found[key][1] - cov) <= tolerance["cov"] * np.outer(deviation, deviation)).all(), (
            name,
            key,
        )
