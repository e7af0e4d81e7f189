"""Plans within limits, beside IPOPT's and DAQP's: `python benchmarks/limits.py FOLDER`.

FOLDER, which defaults to $JPLG_REFERENCE_DATA, holds tclab_runs.csv: twelve runs of a Temperature Control Lab
board, logged by Alexander Dowling's group at Notre Dame (github.com/dowlinglab/pyomo-doe), a row every 3 s.

A heater is identified from them, and planned from 1,000 of its filtered states to as many set-points. A car
is then steered round an obstacle. All is in float64, every solver starts afresh, and the plans must agree.
"""

import argparse
import os
import time
from pathlib import Path

import casadi
import daqp
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from timing import describe_device, timed

import jplg

HORIZON, COUNT, SINGLES = 40, 1000, 50
POWER, MOVE, HOTTEST, EFFORT = (0.0, 100.0), 10.0, 50.0, 1e-3
IPOPT = {"print_time": False, "expand": True, "ipopt": {"print_level": 0, "sb": "yes", "tol": 1e-10}}
LINEAR = {
    "hessian_constant": "yes",
    "jac_c_constant": "yes",
    "jac_d_constant": "yes",
    "mehrotra_algorithm": "yes",
}


def identified(folder):
    """The heater with its temperature as the first state; and starts, with their inputs and set-points."""
    logs = pd.read_csv(folder / "tclab_runs.csv")
    y, u = (logs[names].to_numpy(float).reshape(12, 301, -1) for names in (["temp1", "temp2"], ["heater"]))
    model = jplg.fit(y, u, dim=3).model.to_lds()
    turn = np.vstack([model.H, model.H[:1] @ model.A])
    offset = np.r_[model.observation_offset, 0]
    A = turn @ model.A @ np.linalg.inv(turn)
    b = turn @ model.state_offset + offset - A @ offset
    states = np.reshape(np.asarray(jplg.filter(model, y, u).predicted_mean)[:, 1:] @ turn.T + offset, (-1, 3))
    rng = np.random.default_rng(0)
    rows = rng.choice(np.flatnonzero(states[:, 0] < HOTTEST - 8), COUNT)
    return tuple(map(np.asarray, (A, turn @ model.B, b))), (
        states[rows],
        u[:, :-1].reshape(-1, 1)[rows],
        rng.uniform(35, 55, COUNT),
    )


def heater_planner(A, B, b):
    identity = np.eye(3)
    noises = dict(H=identity, Q=identity, R=identity, initial_mean=np.zeros(3), initial_cov=identity)
    model = jplg.LDS(A=A, B=B, state_offset=b, **noises)

    def plan(start, previous, setpoint):
        return jplg.ilqr(
            model,
            lambda x, u: (x[0] - setpoint) ** 2 + EFFORT * u[0] ** 2,
            start,
            HORIZON,
            final_cost=lambda x: (x[0] - setpoint) ** 2,
            input_limits=POWER,
            rate_limits=MOVE,
            state_limits=(None, [HOTTEST, np.inf, np.inf]),
            previous_input=previous,
        ).inputs[:, 0]

    return plan


def by_ipopt(A, B, b):
    """With the states as unknowns, and told that the problem is a quadratic program."""
    x, u, given = casadi.SX.sym("x", 3, HORIZON), casadi.SX.sym("u", 1, HORIZON), casadi.SX.sym("p", 5)
    before = casadi.horzcat(given[:3], x[:, :-1])
    moves = u - casadi.horzcat(given[3], u[:-1].reshape((1, -1)))
    defects = x - casadi.DM(A) @ before - casadi.DM(B) @ u - casadi.repmat(casadi.DM(b), 1, HORIZON)
    cost = casadi.sumsqr(x[0, :] - given[4]) + EFFORT * casadi.sumsqr(u)
    problem = {"x": casadi.veccat(u, x), "p": given, "f": cost, "g": casadi.veccat(moves, defects)}
    solver = casadi.nlpsol("heater", "ipopt", problem, IPOPT | {"ipopt": IPOPT["ipopt"] | LINEAR})
    room = np.r_[np.full(HORIZON, MOVE), np.zeros(3 * HORIZON)]
    lower = np.r_[np.full(HORIZON, POWER[0]), np.full(3 * HORIZON, -np.inf)]
    upper = np.r_[np.full(HORIZON, POWER[1]), np.tile([HOTTEST, np.inf, np.inf], HORIZON)]
    bounds = {name: casadi.DM(a) for name, a in dict(lbx=lower, ubx=upper, lbg=-room, ubg=room).items()}
    return lambda *given: solver(p=np.hstack(given), **bounds)["x"].full()[:HORIZON, 0]


def condensed(A, B, b):
    """The quadratic program in the inputs alone: its matrices, and the function that gives its vectors."""
    free, effect, rows = np.c_[np.eye(3), np.zeros(3)], np.zeros((3, HORIZON)), []
    for t in range(HORIZON):
        free, effect = A @ free + np.outer(b, [0, 0, 0, 1]), A @ effect + B @ np.eye(1, HORIZON, t)
        rows.append(np.r_[free[0], effect[0]])
    free, effect = np.split(np.array(rows), [4], 1)
    lower = np.repeat([POWER[0], -MOVE, -1e30], HORIZON)
    upper = np.repeat([POWER[1], MOVE, HOTTEST], HORIZON)

    def vectors(start, previous, setpoint):
        drift, shift = free[:, :3] @ start + free[:, 3], np.zeros(3 * HORIZON)
        shift[HORIZON], shift[2 * HORIZON :] = previous[0], -drift
        return (drift - setpoint) @ effect, lower + shift, upper + shift

    hessian = effect.T @ effect + EFFORT * np.eye(HORIZON)
    return hessian, np.vstack([np.eye(HORIZON) - np.eye(HORIZON, k=-1), effect]), vectors


def by_casadis_daqp(*plant):
    hessian, rows, vectors = condensed(*plant)
    h, a = casadi.DM(hessian), casadi.sparsify(casadi.DM(rows))
    solver = casadi.conic("heater", "daqp", {"h": h.sparsity(), "a": a.sparsity()})

    def plan(*given):
        g, lower, upper = vectors(*given)
        bounds = dict(lbx=lower[:HORIZON], ubx=upper[:HORIZON], lba=lower[HORIZON:], uba=upper[HORIZON:])
        return solver(h=h, a=a, g=g, **bounds)["x"].full()[:, 0]

    return plan


def by_daqp(*plant):
    """Through its own binding, which factors the matrices once for all the problems."""
    hessian, rows, vectors = condensed(*plant)
    solver, (g, lower, upper) = daqp.Model(), vectors(np.full(3, 20.0), [0.0], 40.0)
    inactive = np.zeros(3 * HORIZON, np.int32)
    solver.setup(hessian, g, rows, upper, lower, inactive)

    def plan(*given):
        g, lower, upper = vectors(*given)
        solver.update(f=g, bupper=upper, blower=lower, sense=inactive)
        return solver.solve()[0].copy()

    return plan


def loop(plan, cases, count):
    """The plans of the first cases, and the least time that all of them took."""
    rows, times = list(zip(*cases, strict=True))[:count], []
    for _ in range(4):
        start = time.perf_counter()
        plans = [np.asarray(plan(*row)) for row in rows]
        times.append(time.perf_counter() - start)
    return np.array(plans), min(times)


def heater(folder):
    plant, cases = identified(folder)
    plan = heater_planner(*plant)
    together = timed(jax.vmap(plan), *cases)
    print(f"| solver | one plan | {COUNT:,} plans | largest difference in power |\n|---|---|---|---|")
    one = loop(jax.jit(plan), cases, SINGLES)[1] / SINGLES
    print(f"| jplg | {1e3 * one:.2f} ms | {1e3 * together.seconds:.0f} ms | |")
    peers = {"IPOPT": by_ipopt, "DAQP through CasADi": by_casadis_daqp, "DAQP, factored once": by_daqp}
    for name, build in peers.items():
        plans, seconds = loop(build(*plant), cases, SINGLES if build is by_ipopt else COUNT)
        each, gap = 1e3 * seconds / len(plans), np.abs(plans - together.result[: len(plans)]).max()
        assert gap < 0.1, (name, gap)
        print(f"| {name} | {each:.2f} ms | {each * COUNT:,.0f} ms | {gap:.0e} |")
    print(f"\nThe first call for the batch took {together.first_call:.1f} s.\n")


GOAL, START, OBSTACLE, STEERING = (
    np.array([5.0, 0]),
    np.array([0, 0, 0, 1.0]),
    (2.5, 0.2, 0.8),
    np.array([1, 2.0]),
)


def drive(x, u, xp=jnp):
    """The state is (east, north, heading, speed), and the input (curvature, acceleration)."""
    return [
        x[0] + 0.1 * x[3] * xp.cos(x[2]),
        x[1] + 0.1 * x[3] * xp.sin(x[2]),
        x[2] + 0.1 * x[3] * u[0],
        x[3] + 0.1 * u[1],
    ]


def miss(x):
    return (x[0] - GOAL[0]) ** 2 + (x[1] - GOAL[1]) ** 2


def driving_cost(x, u):
    return 0.1 * (miss(x) + u[0] ** 2 + u[1] ** 2)


def intrusion(x, u):
    return OBSTACLE[2] ** 2 - (x[0] - OBSTACLE[0]) ** 2 - (x[1] - OBSTACLE[1]) ** 2


def car():
    model = jplg.Nonlinear(
        f=lambda x, u: jnp.stack(drive(x, u)), Q=np.eye(4), initial_mean=START, initial_cov=np.eye(4)
    )
    options = dict(
        final_cost=lambda x: 10 * miss(x), input_limits=(-STEERING, STEERING), constraints=intrusion
    )
    ours = timed(lambda start: jplg.ilqr(model, driving_cost, start, HORIZON, **options), START)

    x, u = casadi.SX.sym("x", 4, HORIZON), casadi.SX.sym("u", 2, HORIZON)
    steps = list(
        zip([casadi.DM(START), *casadi.horzsplit(x)], casadi.horzsplit(u), casadi.horzsplit(x), strict=False)
    )
    cost = sum(driving_cost(now, act) for now, act, _ in steps) + 10 * miss(x[:, -1])
    rows = [
        casadi.vertcat(after - casadi.vertcat(*drive(now, act, casadi)), intrusion(after, act))
        for now, act, after in steps
    ]
    solver = casadi.nlpsol(
        "car", "ipopt", {"x": casadi.veccat(u, x), "f": cost, "g": casadi.vertcat(*rows)}, IPOPT
    )
    bound = np.r_[np.tile(STEERING, HORIZON), np.full(4 * HORIZON, np.inf)]
    coasting = np.r_[
        np.zeros(2 * HORIZON), np.ravel(START + np.outer(np.arange(1, HORIZON + 1), [0.1, 0, 0, 0]))
    ]
    bounds = dict(x0=coasting, lbx=-bound, ubx=bound, lbg=np.tile([0, 0, 0, 0, -np.inf], HORIZON), ubg=0)
    theirs = timed(lambda: solver(**bounds)["x"].full()[: 2 * HORIZON, 0], compiled=False)
    gap = np.abs(theirs.result - np.ravel(ours.result.inputs)).max()
    assert ours.result.converged and gap < 1e-4, gap
    print(
        f"A car and an obstacle: jplg {1e3 * ours.seconds:.1f} ms, IPOPT {1e3 * theirs.seconds:.1f} ms; ",
        end="",
    )
    print(f"the inputs differ by {gap:.0e}. The first call took {ours.first_call:.1f} s.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, default=os.environ.get("JPLG_REFERENCE_DATA"))
    if (folder := parser.parse_args().folder) is None:
        parser.error("give FOLDER, or set JPLG_REFERENCE_DATA")
    jax.config.update("jax_enable_x64", True)
    print(describe_device(), end="\n\n")
    heater(folder)
    car()
