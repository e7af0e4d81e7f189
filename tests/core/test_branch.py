import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jplg._jax.branch import seldom


def function(x, count):
    return jnp.sin(x * x[::-1]) * count, count + 1


def total(flag, x):
    return (seldom(jnp.asarray(flag), function, x, jnp.int32(3))[0] ** 2).sum()


@pytest.mark.parametrize("flag", [False, True])
@pytest.mark.parametrize(
    "transform", [jax.grad, jax.jacfwd, jax.hessian, lambda f: jax.jacrev(jax.grad(f))], ids=range(4)
)
def test_a_seldom_branch_has_the_derivatives_of_plain_code(flag, transform):
    x = jnp.linspace(0.1, 1, 6).reshape(2, 3)
    found = jax.jit(jax.vmap(transform(lambda x: total(flag, x))))(x)
    np.testing.assert_allclose(found, jax.vmap(transform(lambda x: flag * (function(x, 3)[0] ** 2).sum()))(x))
