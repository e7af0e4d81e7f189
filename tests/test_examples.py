"""Every example in the README, the manual, the notebooks and the docstrings. A warning fails it."""

import doctest
import importlib
import json
import re
import subprocess
import sys
from pathlib import Path

import jax
import matplotlib.pyplot as plt
import numpy as np
import pytest

import jplg

ROOT = Path(__file__).parents[1]
MODULES = [
    ".".join(file.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
    for file in sorted(ROOT.glob("jplg/**/*.py"))
    if ">>> " in file.read_text()
]


def code_of(page):
    return "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE))


PAGES = [page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if code_of(page)]


@pytest.fixture
def as_a_user(tmp_path, monkeypatch):
    """JAX's own defaults, in an empty folder. An example may change them."""
    defaults = {
        "jax_enable_x64": False,
        "jax_numpy_rank_promotion": "allow",
        "jax_numpy_dtype_promotion": "standard",
    }
    before = {name: jax.config.values[name] for name in defaults}
    monkeypatch.chdir(tmp_path)
    for name, value in defaults.items():
        jax.config.update(name, value)
    with plt.rc_context():
        yield
    plt.close("all")
    for name, value in before.items():
        jax.config.update(name, value)


@pytest.mark.slow
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page(page, as_a_user):
    exec(compile(code_of(page), page.name, "exec"), {"__name__": "__main__"})


@pytest.mark.slow
@pytest.mark.parametrize("notebook", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda file: file.name)
def test_notebook(notebook, as_a_user, request):
    cells = json.loads(notebook.read_text("utf-8"))["cells"]
    code = "\n".join("".join(cell["source"]) for cell in cells if cell["cell_type"] == "code")
    if "import numpyro" in code:
        pytest.importorskip("numpyro")
    if "JPLG_REFERENCE_DATA" in code:
        request.getfixturevalue("reference_data")
    exec(compile(code.replace("%matplotlib inline", ""), notebook.name, "exec"), {"__name__": "__main__"})


@pytest.mark.slow
@pytest.mark.parametrize("module", MODULES)
def test_docstrings(module, as_a_user):
    names = {"jplg": jplg, "jax": jax, "jnp": jax.numpy, "np": np}
    failed, attempted = doctest.testmod(importlib.import_module(module), extraglobs=names, verbose=False)
    assert failed == 0 and attempted > 0


def test_importing_loads_no_extra_and_changes_no_setting():
    program = (
        "import sys, jax; before = dict(jax.config.values); import jplg;"
        "assert not {'matplotlib', 'pandas'} & set(sys.modules);"
        "assert before.items() <= jax.config.values.items()"
    )
    subprocess.run([sys.executable, "-c", program], check=True)
