"""Every example in the README, the manual and the docstrings."""

import doctest
import importlib
import pkgutil
import re
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

import jplg

ROOT = Path(__file__).parents[1]
MODULES = [module.name for module in pkgutil.walk_packages(jplg.__path__, "jplg.")]


def code_of(page):
    return "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE))


PAGES = [page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if code_of(page)]


@pytest.mark.slow
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page(page, tmp_path):
    subprocess.run([sys.executable, "-c", code_of(page)], cwd=tmp_path, check=True)


@pytest.mark.slow
def test_docstrings(float32, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"jplg": jplg, "jax": jax, "jnp": jax.numpy, "np": np}
    results = [doctest.testmod(importlib.import_module(name), extraglobs=names) for name in MODULES]
    assert sum(result.failed for result in results) == 0
    assert sum(result.attempted for result in results) > 0


def test_importing_loads_no_extra_and_changes_no_setting():
    program = (
        "import sys, jax; before = dict(jax.config.values); import jplg;"
        "assert not {'matplotlib', 'pandas'} & set(sys.modules);"
        "assert before.items() <= jax.config.values.items()"
    )
    subprocess.run([sys.executable, "-c", program], check=True)
