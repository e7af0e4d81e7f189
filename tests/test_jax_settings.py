"""jplg obeys the settings of the JAX around it, at the first call and at later ones."""

import os
import subprocess
import sys

import jax
import numpy as np
import pytest

import jplg

WALK = "jplg.LDS(A=1, H=1, Q=1, R=1, initial_mean=0, initial_cov=1)"


@pytest.mark.parametrize(
    "setting",
    [lambda: jax.transfer_guard("disallow"), jax.disable_jit, lambda: jax.debug_infs(True)],
    ids=["transfer_guard", "disable_jit", "debug_infs"],
)
def test_later_calls_are_as_the_first(setting, float32):
    model = jplg.LDS(A=1, H=1, Q=1, R=1, initial_mean=0, initial_cov=jplg.Diffuse())
    for _ in range(12):
        with setting():
            found = jplg.filter(model, np.arange(7.0))
        assert isinstance(found.mean, jax.Array) and np.asarray(found.mean)[0, 0] == 0


PROGRAMS = {
    "a committed device": f"""
jax.config.update("jax_num_cpu_devices", 2)
import jplg
y = jax.device_put(np.ones(5, np.float32), jax.devices()[1])
bent = jplg.Nonlinear(f=lambda x, u: x, h=lambda x, u: x, Q=1, R=1, initial_mean=0, initial_cov=1)
for model in [{WALK}] * 8 + [bent]:
    assert jplg.filter(model, y).mean.devices() == y.devices()
with jax.default_device(jax.devices()[1]):
    assert jplg.filter({WALK}, np.ones(5)).mean.devices() == y.devices()
""",
    "a first import under jit": f"""
jax.jit(lambda: __import__("jplg") and None)()
import jplg
compiled = []
jax.monitoring.register_event_duration_secs_listener(lambda event, *_, **__: compiled.append(event))
jplg.filter({WALK}, np.ones(5))
assert not compiled or jplg.which_path() == "scan", compiled
""",
    "a first refine without jit": f"""
import jplg
with jax.disable_jit():
    first = jplg.refine({WALK}, np.arange(5.0), trainable="Q", progress=False)
second = jplg.refine({WALK}, np.arange(5.0), trainable="Q", progress=False)
np.testing.assert_allclose(second.model.Q, first.model.Q, 1e-3)
""",
}


@pytest.mark.slow
@pytest.mark.parametrize("name", PROGRAMS)
def test_in_a_new_process(name):
    program = "import jax, numpy as np" + PROGRAMS[name]
    subprocess.run(
        [sys.executable, "-c", program],
        check=True,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
    )


def test_a_failed_plgs_mean_can_be_read_with_the_nan_check_on():
    model = jplg.PLG.from_lds(jplg.LDS(A=0.5, H=1, Q=1, R=1, initial_mean=0, initial_cov=1))
    failed = jax.jit(lambda y: jplg.filter(model, y).belief)(np.array([np.inf]))
    jax.clear_caches()
    with jax.debug_nans(True):
        assert np.isnan(failed.mean).all()
