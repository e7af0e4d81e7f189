"""What every traceable public function becomes on a GPU and a TPU, found by lowering it for them."""

import functools
import inspect
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jplg
from jplg import control, structural

pytestmark = pytest.mark.usefixtures("float32")
Y, U = np.linspace(-1, 1, 6, dtype=np.float32).reshape(2, 3, 1), np.ones((3, 1), np.float32)
EYE = np.eye(2, dtype=np.float32)
UNTRACEABLE = """backtest by_step components ce choose_order fit iv load policy_search save to_system using
    which_path"""
ITERATIVE = (
    "Laplace PLG em ilqr lag lqr maximize_likelihood mpc refine solve_lyapunov solve_riccati steady_state"
)
"""These iterate until they converge, so the host must read a flag at each turn."""


def key():
    return jax.random.key(0)


def noises(s):
    return {"Q": s * EYE, "R": s, "initial_mean": s * EYE[0], "initial_cov": s * EYE}


def lds(s, **more):
    return jplg.LDS(**{"A": s * EYE, "B": s * EYE[:, :1], "H": s * EYE[:1]} | noises(s) | more)


def bent(s, **more):
    functions = {"f": lambda x, u: jnp.sin(s * EYE @ x) + u, "h": lambda x, u: x @ x}
    return jplg.Nonlinear(**functions | noises(s) | more)


def gp(s, **more):
    x = s * np.linspace(0, 1, 12, dtype=np.float32).reshape(4, 3)
    return jplg.GP(x, s * x[:, :2], lengthscales=s, signal_variance=s, noise_variance=s, **more)


def cost(x, u):
    return x @ x + u @ u


def scored(model, method=None):
    return jplg.log_likelihood(model, Y, U, method=method)


def online(s):
    belief, score = jplg.update(lds(s), jplg.initial_belief(lds(s)).replace(cov=s * EYE), Y[0, 0])
    return score, jplg.predict(lds(s), belief, U[0]).cov


def late(s):
    belief = jplg.predict(lds(s), jplg.initial_belief(lds(s), lag=2), U[0])
    return jplg.update(lds(s), belief, Y[0, 0], age=1)[0].past(1).cov


def estimates(result):
    return result.mean, result.cov


def views(s):
    model = jplg.PLG.from_lds(lds(s), skyline=[(1, 0), (2, 0)])
    named = {name: getattr(model, name) for name in ("G", "J", "Sigma_eta", "C_eta", "mu0", "Sigma0", "L")}
    return jplg.PLG(skyline=model.skyline, **named).to_lds()


def gp_queries(s, **more):
    model, x = gp(s, **more), s * np.ones(3, np.float32)
    return (
        model(x),
        model.variance(x),
        model.moments(x, jnp.diag(x)),
        model.covariance(x),
        model.log_evidence(),
    )


def along_states(s):
    """With the GP held still, its rules for the derivative by the point alone come into play."""
    model, x = gp(1.0), s * np.ones(3, np.float32)
    return model(x), model.draw(key(), features=4)(x)


def rollouts(s):
    task = control.Task(
        cost=control.SaturatingCost(EYE[0], EYE), initial_mean=EYE[0], initial_cov=EYE, steps=2, input_limit=1
    )
    dynamics, policy = control.GPDynamics(gp(1.0)), control.RBFPolicy(s * EYE, s * EYE[:1], s * EYE[0] + 1)
    return (
        control.moment_rollout(dynamics, policy, task),
        control.pathwise_rollouts(dynamics, control.LinearPolicy(s * EYE[:1]), task, key(), 100),
    )


def parts(s):
    trend = structural.Trend(level_variance=s, slope_variance=s) + structural.Noise(s)
    return (trend + structural.ARIMA((2, 0, 1), ar=s * EYE[0], ma=s[None], variance=s)).model()


# Each is a function of one number. Its name lists the public functions that it stands for.
DIFFERENTIABLE = {
    "log_likelihood": lambda s: scored(lds(s)),
    "log_likelihood of a Diffuse start": lambda s: scored(lds(s, initial_cov=jplg.Diffuse())),
    "filter, forecast": lambda s: estimates(jplg.forecast(lds(s), Y[:, :2], U, steps=1)),
    "smooth": lambda s: estimates(jplg.smooth(lds(s), Y, U)),
    "sample": lambda s: jplg.sample(lds(s), key(), 3, U),
    "sample_posterior": lambda s: jplg.sample_posterior(lds(s), key(), Y, U),
    "initial_belief, update, predict": online,
    "PLG": views,
    "Extended": lambda s: scored(bent(s), jplg.Extended()),
    "Unscented": lambda s: scored(bent(s)),
    "Iterated, Gated": lambda s: scored(bent(s), jplg.Gated(jplg.Iterated(jplg.Extended(), updates=2))),
    "Particles": lambda s: scored(bent(s), jplg.Particles(4, key())),
    "Ensemble": lambda s: scored(bent(s), jplg.Ensemble(4, key())),
    "Laplace": lambda s: scored(jplg.with_density(lds(s, R=0), lambda y, z: y * z - z**4), jplg.Laplace()),
    "Switching": lambda s: scored(jplg.Switching([lds(s), lds(s / 2)], s * EYE + (1 - s) / 2)),
    "Laplace, counts": lambda s: jplg.log_likelihood(
        jplg.with_density(lds(s, R=0), jplg.Poisson()), Y // 1 % 2, U
    ),
    "stack": lambda s: jplg.stack([lds(s), lds(s / 2)])[1].A,
    "Trainable": lambda s: jax.tree.map(lambda leaf: s * leaf, jplg.Trainable(lds(0.5))).model.Q,
    "with_density": lambda s: jplg.with_density(lds(s, R=0), jnp.multiply).f(s * EYE[0], s[None]),
    "moments": lambda s: jplg.moments(jnp.sin, s * EYE[0], s * EYE, method=jplg.GaussHermite(2)),
    "propagate, expected_utility": lambda s: jplg.expected_utility(bent(s), jnp.sum, 3, U),
    "discretize": lambda s: jplg.discretize(s * np.ones(600, np.float32), A=-s * EYE, H=EYE[:1], **noises(s)),
    "linearize": lambda s: jplg.linearize(bent(s), s * EYE[0], U[0]),
    "solve_lyapunov": lambda s: jplg.solve_lyapunov(s * EYE, s * EYE),
    "solve_riccati": lambda s: jplg.solve_riccati(*[s * EYE] * 4),
    "steady_state": lambda s: jplg.steady_state(lds(s)),
    "lqr, expected_cost": lambda s: jplg.expected_cost(
        lds(s), jplg.lqr(lds(s), EYE, 1).policy, lambda x, y, u: cost(x, u)
    ),
    "closed_loop": lambda s: jplg.closed_loop(lds(s), lambda b: EYE[:1] @ b.mean, key(), 3, shape=2),
    "ilqr": lambda s: jplg.ilqr(bent(s), cost, s * EYE[0], 3, input_limits=[[-1], [1]]),
    "ilqr, within limits": lambda s: jplg.ilqr(lds(s), cost, s * EYE[0], 3, rate_limits=s, state_limits=1),
    "innovation": lambda s: jplg.innovation(lds(s), jplg.initial_belief(lds(s)), Y[:, 0]).log_likelihood,
    "lag": late,
    "poles": lambda s: abs(jplg.poles(lds(s))),
    "impulse_response, step_response": lambda s: jplg.step_response(lds(s), 3),
    "frequency_response": lambda s: abs(jplg.frequency_response(lds(s), [0.1, 0.2])),
    "predict_ahead": lambda s: jplg.predict_ahead(lds(s), Y, U, steps=2),
    "simulate": lambda s: jplg.simulate(lds(s), Y, U),
    "check_residuals": lambda s: jplg.check_residuals(lds(s), Y, U, lags=1).autocorrelation,
    "nees": lambda s: jplg.nees(jplg.filter(lds(s), Y, U), np.ones((2, 3, 2), np.float32)).values,
    "GP": gp_queries,
    "GP with inducing points": functools.partial(gp_queries, inducing=np.eye(2, 3, dtype=np.float32)),
    "GP along states": along_states,
    "moment_rollout, pathwise_rollouts": rollouts,
    "structural": parts,
}
OTHERS = {
    "Cubature": lambda s: estimates(jplg.smooth(bent(s), Y, U, method=jplg.Cubature())),
    "mpc": lambda s: jplg.mpc(lds(s), cost, 3)(jplg.initial_belief(lds(s))),
    "em": lambda s: jplg.em(lds(s), Y, U).model,
    "refine": lambda s: jplg.refine(lds(0.5), s * Y, U, trainable="Q").model,
    "maximize_likelihood, standard_errors": lambda s: (
        jplg.standard_errors(jplg.maximize_likelihood(lds, jplg.Positive(s), Y, U), Y, U).cov
    ),
}


def lowered(function, platform):
    """The program as XLA is given it."""
    traced = jax.jit(function).trace(np.float32(0.5))
    return traced.lower(lowering_platforms=(platform,)).as_text("hlo", debug_info=True)


def rounded_products(text):
    lines = re.findall(r"^.* (?:dot|convolution)\(.*$", text, re.M)
    return [line for line in lines if "operand_precision={highest,highest}" not in line]


def waits_in_loops(text):
    """The branches, and the loops that no counter ends, which are inside a loop."""
    bodies = dict(re.findall(r"^(?:ENTRY )?%?(\S+) [^\n]*\{\n(.*?)^\}", text, re.M | re.S))

    def is_wait(line):
        if not (condition := re.search(r" while\(.*condition=%?([\w.-]+)", line)):
            return " conditional(" in line
        operations = re.findall(r"[})\]] ([\w-]+)\(", bodies[condition[1]])
        return [name for name in operations if name not in ("parameter", "get-tuple-element")] != [
            "constant",
            "compare",
        ]

    @functools.cache
    def waits(name):
        called = re.findall(r"(?:to_apply|body)=%?([\w.-]+)", bodies[name])
        return set(filter(is_wait, bodies[name].splitlines())).union(*map(waits, called))

    return set().union(*map(waits, re.findall(r"body=%?([\w.-]+)", text)))


def total(function):
    """Under `jit`, rules for derivatives are traced after the function has returned."""

    @jax.jit
    def summed(s):
        return sum((a * a).sum() for a in jax.tree.leaves(function(s)) if a.dtype == np.float32)

    return summed


@pytest.mark.slow
@pytest.mark.parametrize("name", DIFFERENTIABLE | OTHERS)
def test_full_precision_and_no_waiting_in_a_loop(name):
    function = OTHERS[name] if name in OTHERS else jax.value_and_grad(total(DIFFERENTIABLE[name]))
    # On a TPU `poles` calls back to the host, which cannot be lowered without one.
    text = lowered(function, "cuda" if name == "poles" else "tpu")
    assert rounded_products(text) == []
    assert not re.search(r"\b(f64|c128)\[", text)
    assert "callback" not in text
    assert name.partition(",")[0] in ITERATIVE.split() or not waits_in_loops(text)


def test_every_public_function_is_listed():
    listed = set(re.findall(r"\w+", " ".join([*DIFFERENTIABLE, *OTHERS, UNTRACEABLE])))
    public = {n for room in (jplg, control) for n in room.__all__ if inspect.isfunction(getattr(room, n))}
    assert public <= listed


def test_the_readers_of_a_program_find_faults():
    def careless(s):
        def step(x, _):
            x = jax.lax.while_loop(lambda x: x.sum() < 9, lambda x: x @ x, x)
            return jax.lax.cond(x.sum() > 0, jnp.sin, jnp.cos, x), None

        return jax.lax.scan(lambda x, _: jax.lax.scan(step, x, length=2), s * EYE, length=3)[0]

    text = lowered(careless, "cuda")
    assert (len(rounded_products(text)), len(waits_in_loops(text))) == (1, 2)


def test_a_chosen_precision_is_for_the_users_functions_alone():
    def run(s):
        weights = s * np.ones((2, 700), np.float32)
        model = bent(s, f=lambda x, u: weights @ jnp.tanh(x @ weights))
        return jplg.propagate(model, 1, method=jplg.Cubature()).cov, jplg.solve_lyapunov(s * EYE, EYE)

    assert rounded_products(lowered(run, "cuda")) == []
    with jax.default_matmul_precision("tensorfloat32"):
        assert len(rounded_products(lowered(run, "cuda"))) == 2


def test_float64_is_forced_on_the_host_alone():
    files = Path(jplg.__file__).parent.rglob("*.py")
    forcing = {file.stem for file in files if "enable_x64(True)" in file.read_text()}
    assert forcing == {"backend", "deferred", "precision"}


@pytest.mark.slow
def test_a_forward_derivative_takes_no_float64_on_an_accelerator(float32):
    def run(s):
        model = jplg.LDS(A=s, H=1, Q=1, R=1, initial_mean=0, initial_cov=1)
        return jplg.filter(model, np.ones(5, np.float32)).mean

    assert "f64[" not in lowered(jax.jacfwd(run), "tpu")
