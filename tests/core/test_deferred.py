"""A deferred call behaves as the function itself under every transformation."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jplg._jax.deferred import Target, deferred, in_blocks

X, W = np.linspace(0.1, 0.9, 3), np.linspace(1.0, 2.0, 6).reshape(2, 3)


def plain(x, w):
    return {
        "value": jnp.sin(jnp.broadcast_to(x, w.shape) * w).sum() * x[0],
        "count": (x > 0.2).sum(dtype=jnp.int32),
    }


def lazy(x, w, seen=None):
    def function(target, x, w):
        if seen is not None:
            seen.append(target)
        return plain(x, w)

    shapes = {"value": jax.ShapeDtypeStruct((), x.dtype), "count": jax.ShapeDtypeStruct((), jnp.int32)}
    return deferred(function, shapes, x, w)


def summed(f):
    return lambda x, w: jax.vmap(f, (None, 0))(x, w).sum()


TRANSFORMATIONS = {
    "grad": lambda f: jax.value_and_grad(f, (0, 1)),
    "hessian": jax.hessian,
    "reverse twice": lambda f: jax.jacrev(jax.jacrev(f)),
    "grad of vmap": lambda f: jax.grad(summed(f)),
    "vmap of grad": lambda f: jax.vmap(jax.grad(f), (None, 0)),
    "grad of scan": lambda f: jax.grad(lambda x, w: jax.lax.map(lambda row: f(x, row), w).sum()),
}


@pytest.mark.parametrize("name", TRANSFORMATIONS)
def test_transformations(name):
    found, expected = (
        jax.jit(TRANSFORMATIONS[name](lambda x, w, f=f: f(x, w)["value"]))(X, W) for f in (lazy, plain)
    )
    chex.assert_trees_all_close(found, expected, rtol=1e-13)


@pytest.mark.cpu
def test_it_is_traced_only_when_lowered_and_is_told_for_what():
    seen = []
    gradient = jax.jit(jax.grad(lambda x: lazy(x, W, seen)["value"]))
    traced = gradient.trace(X)
    assert seen == []
    traced.lower(lowering_platforms=("cuda",))
    jax.export.export(gradient, platforms=["cpu"])(X)
    assert seen == [Target("accelerator", False), Target("scan", False)]


def test_a_replicated_argument_has_its_whole_gradient_under_shard_map():
    def total(x, w):
        def local(x, w):
            return lazy(x, w)["value"][None]

        mesh = jax.make_mesh((1,), ("k",), (jax.sharding.AxisType.Auto,))
        return jax.shard_map(local, mesh=mesh, in_specs=(jax.P(), jax.P("k")), out_specs=jax.P("k"))(
            x, w
        ).sum()

    expected = jax.grad(lambda x: plain(x, W)["value"])(X)
    chex.assert_trees_all_close(jax.jit(jax.grad(total))(X, W), expected, rtol=1e-13)


@pytest.mark.parametrize("batch", [(0,), (3,), (7,), (5, 2), (2, 5)])
def test_blocks_under_vmap_give_what_the_whole_batch_does(batch):
    whole, blocked = plain, lambda x, w: in_blocks(4, plain, x, w)
    for _ in batch:
        whole, blocked = jax.vmap(whole, (0, None)), jax.vmap(blocked, (0, None))
    x = np.random.default_rng(0).uniform(size=(*batch, 3))
    chex.assert_trees_all_close(jax.jit(blocked)(x, W), whole(x, W), rtol=1e-13)
    assert ("while" in jax.jit(blocked).lower(x, W).as_text()) == (np.prod(batch) > 4)
