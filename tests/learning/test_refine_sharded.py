import os
import subprocess
import sys

import pytest

SCRIPT = """
import sys, jax, numpy as np, jplg
jax.config.update("jax_num_cpu_devices", 2)
jax.config.update("jax_enable_x64", True)
y = np.random.default_rng(0).normal(size=(10, 7, 1)) * 3
start = jplg.LDS(A=0, H=0, Q=1, R=1, D=0, initial_mean=0, initial_cov=1)
mesh = jax.make_mesh((2,), ("data",), (jax.sharding.AxisType[sys.argv[1]],))
sharded = jax.device_put(y, jax.NamedSharding(mesh, jax.P("data")))
result = jplg.refine(start, sharded, np.ones((7, 1)), trainable=("R", "D"), progress=False)
np.testing.assert_allclose([result.model.D[0, 0], result.model.R[0, 0]], [y.mean(), y.var()], rtol=1e-5)
"""


@pytest.mark.slow
@pytest.mark.parametrize("axes", ["Auto", "Explicit"])
def test_sharded_data_give_the_same_fit_and_are_not_gathered(axes, tmp_path):
    flags = {"XLA_FLAGS": f"--xla_dump_to={tmp_path} --xla_dump_hlo_module_re=.*on_rows.*"}
    environment = os.environ | flags | {"JAX_ENABLE_COMPILATION_CACHE": "false"}
    subprocess.run([sys.executable, "-c", SCRIPT, axes], env=environment, check=True)
    programs = [path.read_text() for path in tmp_path.glob("*after_optimizations.txt")]
    assert sum("all-reduce" in text for text in programs) >= 2
    assert not any("all-gather" in text for text in programs)
