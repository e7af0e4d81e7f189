import jax
import jax.numpy as jnp
import pytest

from jplg._jax.compiling import quick_jit


def test_it_runs_alone_and_inside_any_transformation():
    cube, two = quick_jit(lambda x: x**3), jnp.asarray(2.0)
    assert cube(two) == 8
    assert jax.jit(lambda x: x + cube(two))(1.0) == 9
    assert jax.grad(lambda x: cube(x) + x * cube(two))(two) == pytest.approx(20)
    assert jax.vmap(lambda x: x + cube(two))(jnp.zeros(1)) == 8
    assert jax.lax.scan(lambda x, _: (x + cube(two), None), 0.0, length=2)[0] == 16
