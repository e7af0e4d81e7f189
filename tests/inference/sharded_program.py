"""Run by test_platforms.py: sharded data against the dense joint Gaussian, in one process or in two."""

import sys

import jax
import numpy as np
import oracle

import jplg
from jplg._native import library

axes, *cluster = sys.argv[1:]
jax.config.update("jax_enable_x64", True)
jax.config.update("jax_num_cpu_devices", 1 if cluster else 4)
if cluster:
    address, rank = cluster
    jax.distributed.initialize(
        address, 2, int(rank), cluster_detection_method="deactivate", coordinator_bind_address=address
    )

mesh = jax.make_mesh((jax.device_count(),), ("data",), (jax.sharding.AxisType[axes],))
arrays, data = oracle.random_arrays(0, n=2), oracle.random_data(1, (7, 4, 2), gaps=0.2)
# Seven trajectories do not divide evenly: trajectories with no readings fill the last shard.
padded = np.pad(data, [(0, 1), (0, 0), (0, 0)], constant_values=np.nan)
y = jax.make_array_from_callback(
    padded.shape, jax.NamedSharding(mesh, jax.P("data")), lambda index: padded[index]
)


def dense(scale):
    return sum(oracle.posterior(arrays | {"Q": scale * arrays["Q"]}, item).log_likelihood for item in data)


def total(scale, y):
    return jplg.log_likelihood(jplg.LDS(**arrays | {"Q": scale * arrays["Q"]}), y).sum()


program = jax.jit(jax.value_and_grad(total)).lower(1.0, y).compile()
assert "all-gather" not in program.as_text() and "all-reduce" in program.as_text()
before = library.calls()
value, slope = jax.block_until_ready(program(1.0, y))
# The kernel ran once on each of this process's devices.
assert library.calls() - before == jax.local_device_count() * (library.load() is not None)
oracle.assert_close(value, dense(1.0))
oracle.assert_close(slope, (dense(1 + 1e-6) - dense(1 - 1e-6)) / 2e-6, 1e-7)

if axes == "Auto" and not cluster:
    # Float32's test of rounding must not make the devices wait for each other at every step.
    narrow = jplg.LDS(**{name: array.astype(np.float32) for name, array in arrays.items()})
    assert (
        "all-reduce"
        not in jax.jit(jplg.log_likelihood).lower(narrow, y.astype(np.float32)).compile().as_text()
    )

    def act(x):
        """The loops and branches of a constrained plan, and of a late reading."""
        cart = jplg.LDS(A=1, B=1, H=1, Q=1, R=1, initial_mean=0, initial_cov=1)
        belief = jplg.predict(cart, jplg.initial_belief(cart, lag=1), [0.0])
        belief = jplg.update(cart, belief, x[:, :1, 0], age=1)[0]
        return jplg.ilqr(cart, lambda x, u: x @ x + u @ u, belief, 3, rate_limits=0.1).inputs

    whole = np.nan_to_num(padded)
    local = jax.shard_map(act, mesh=mesh, in_specs=jax.P("data"), out_specs=jax.P("data"))
    oracle.assert_close(np.asarray(jax.jit(local)(whole)), np.asarray(jax.jit(act)(whole)), 1e-7)

if not cluster:
    model, expected = jplg.LDS(**arrays), oracle.posterior(arrays, np.vstack([data[6], [np.nan, np.nan]]))
    smoothed, forecast = jplg.smooth(model, y), jplg.forecast(model, y, steps=1)
    assert smoothed.mean.sharding.shard_shape(smoothed.mean.shape)[0] == 2
    oracle.assert_close(np.asarray(smoothed.mean)[6], expected.mean[:-1])
    oracle.assert_close(np.asarray(forecast.cov)[6], expected.observation_cov[-1:])

    functions = jplg.Nonlinear(
        f=lambda x, u: arrays["A"] @ x,
        h=lambda x, u: arrays["H"] @ x,
        **{name: arrays[name] for name in ("Q", "R", "initial_mean", "initial_cov")},
    )
    with jax.set_mesh(mesh):
        under_mesh = jplg.log_likelihood(functions, y, method=jplg.Extended())
        undivided = jax.jit(lambda y: jplg.log_likelihood(functions, y, method=jplg.Extended()))(data)
    oracle.assert_close(np.asarray(undivided).sum(), dense(1.0))
    oracle.assert_close(np.asarray(under_mesh).sum(), dense(1.0))
    for each in (model, functions):
        local = jax.shard_map(
            lambda y, each=each: jplg.smooth(each, y).mean,
            mesh=mesh,
            in_specs=jax.P("data"),
            out_specs=jax.P("data"),
        )
        oracle.assert_close(np.asarray(jax.jit(local)(y))[6], expected.mean[:-1])
