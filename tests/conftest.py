import os
from pathlib import Path

import jax
import pytest
from hypothesis import HealthCheck, settings

jax.config.update("jax_enable_x64", True)

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture
def float32():
    """JAX's default configuration, in which float64 is not available."""
    with jax.enable_x64(False):
        yield


@pytest.fixture(scope="session")
def reference_data():
    """The folder of third-party data sets, which are not distributed with the project."""
    folder = os.environ.get("JPLG_REFERENCE_DATA")
    if not folder:
        pytest.skip("JPLG_REFERENCE_DATA is not set")
    return Path(folder)
