import gc
import os
from pathlib import Path

import jax
import pytest
from hypothesis import HealthCheck, settings
from jaxtyping import install_import_hook

# Several workers, and the programs that they start, share one card.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

jax.config.update("jax_enable_x64", True)
jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_numpy_dtype_promotion", "strict")

# Tracing makes many short-lived objects, and by default a twentieth of the time goes in collecting them.
gc.set_threshold(100_000)

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--accelerator", action="store_true", help="force what a GPU runs, on any device")


def pytest_configure(config):
    # Check the shapes in the package's signatures at every call, except where time is short already.
    if config.option.markexpr != "slow":
        install_import_hook("jplg", "typecheck.check")


@pytest.fixture(autouse=True)
def device(request):
    """Tests run on JAX's default device, except for those of what only a CPU does."""
    import jplg

    marks = {mark.name for mark in request.node.iter_markers()}
    if "kernel" in marks and jplg._native.library.load() is None:
        pytest.skip("the kernel was not built")
    if marks & {"cpu", "kernel"}:
        context = jax.default_device(None if jax.default_backend() == "cpu" else "cpu")
    else:
        context = jplg.using("accelerator" if request.config.option.accelerator else "auto")
    with context:
        yield


@pytest.fixture
def float32():
    """JAX's default configuration, in which float64 is not available."""
    with jax.enable_x64(False):
        yield


@pytest.fixture(
    params=["best", *(pytest.param(older, marks=pytest.mark.slow) for older in ("baseline", "avx2"))]
)
def instructions(request):
    """Each of the kernel's builds in turn."""
    from jplg._native import library  # not before the import hook is in place

    if request.param != "best" and library.choose_instruction_set(request.param) != request.param:
        pytest.skip(f"this processor lacks {request.param}")
    yield
    library.choose_instruction_set(library.INSTRUCTION_SETS[-1])


@pytest.fixture(scope="session")
def reference_data():
    """The folder of third-party data sets, which are not distributed with the project."""
    folder = os.environ.get("JPLG_REFERENCE_DATA")
    if not folder:
        pytest.skip("JPLG_REFERENCE_DATA is not set")
    return Path(folder)


@pytest.fixture(autouse=True, scope="module")
def few_programs():
    """Each compiled program maps memory, and the slow tests would reach Linux's limit of 65,530 mappings."""
    yield
    maps = Path("/proc/self/maps")
    if maps.exists() and maps.read_bytes().count(b"\n") > 30_000:
        jax.clear_caches()
