"""Accelerators, by lowering for them; several devices and processes, on the CPU."""

import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from oracle import random_arrays, random_data

import jplg

pytestmark = pytest.mark.slow
SKYLINE = [(1, 0), (1, 1), (2, 0)]


def bent(model):
    arrays = {name: getattr(model, name) for name in ("Q", "R", "initial_mean", "initial_cov")}
    return jplg.Nonlinear(f=lambda x, u: jax.numpy.sin(x), h=lambda x, u: x[:2] * x[-1], **arrays)


VERBS = {
    "log_likelihood": lambda model, y: jplg.log_likelihood(model, y),
    "filter": lambda model, y: jplg.filter(model, y).mean,
    "smooth": lambda model, y: jplg.smooth(model, y).mean,
    "forecast": lambda model, y: jplg.forecast(model, y, steps=2).mean,
    "sample": lambda model, y: jplg.sample(model, jax.random.key(0), 5, shape=len(y)).observations,
    "sample_posterior": lambda model, y: jplg.sample_posterior(model, jax.random.key(0), y).states,
    "PLG": lambda model, y: jplg.log_likelihood(jplg.PLG.from_lds(model, skyline=SKYLINE), y),
    "extended": lambda model, y: jplg.filter(bent(model), y, method=jplg.Extended()).mean,
    "unscented": lambda model, y: jplg.log_likelihood(bent(model), y, method=jplg.Unscented()),
    "cubature": lambda model, y: jplg.smooth(bent(model), y, method=jplg.Cubature()).mean,
    "particles": lambda model, y: jplg.log_likelihood(
        bent(model), y, method=jplg.Particles(count=50, key=jax.random.key(0))
    ),
    "update": lambda model, y: (
        jplg.predict(model, jplg.update(model, jplg.initial_belief(model), y[:, 0])[0]).mean
    ),
}


@pytest.mark.parametrize("verb", VERBS)
def test_verbs_and_gradients_lower_for_accelerators(float32, verb):
    model, y = jplg.LDS(**random_arrays(0)), jax.ShapeDtypeStruct((1000, 5, 2), np.float32)
    traced = jax.jit(jax.value_and_grad(lambda model, y: VERBS[verb](model, y).sum()))
    for platform in ("cuda", "tpu"):
        text = jax.export.export(traced, platforms=[platform])(model, y).mlir_module()
        assert not re.search(r"custom_call @\w*(callback|lapack)", text)
        assert all("HIGHEST" in line for line in text.splitlines() if "stablehlo.dot_general" in line)
        assert not re.search(r"x128xf32", text), "the CPU's small blocks would serialise an accelerator"


def test_a_second_call_does_not_compile(caplog):
    jplg.log_likelihood(jplg.LDS(**random_arrays(0)), [random_data(0, (length, 2)) for length in (21, 19)])
    with jax.log_compiles():
        for lengths in [(21, 19), (18, 23)]:
            jplg.log_likelihood(
                jplg.LDS(**random_arrays(1)), [random_data(1, (length, 2)) for length in lengths]
            )
    assert "Compiling" not in caplog.text


def launch(*arguments):
    script = Path(__file__).with_name("sharded_program.py")
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(sys.path),
        "JAX_ENABLE_COMPILATION_CACHE": "false",
    }
    return subprocess.Popen([sys.executable, script, *arguments], env=environment)


@pytest.mark.parametrize("axes", ["Auto", "Explicit"])
def test_several_devices(axes):
    assert launch(axes).wait() == 0


def test_two_processes():
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    processes = [launch("Auto", address, str(rank)) for rank in range(2)]
    try:
        assert [process.wait() for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
