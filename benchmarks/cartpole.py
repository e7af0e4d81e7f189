"""Learn the cart-pole swing-up from nothing, then test the policy on fresh episodes.

    python benchmarks/cartpole.py --seed 0

The plant, start distribution, sensor noise and cost are those of pilco-matlab. The learner sees only noisy
states and its own inputs, in six episodes of 2.6 s. It is tested on episodes of 4 s.
The last line printed is JSON.
"""

from swing_up import learn_and_report

# isort: split
import jax
import jax.numpy as jnp
import numpy as np

from jplg import control

CART, POLE, LENGTH, FRICTION, GRAVITY = 0.5, 0.5, 0.5, 0.1, 9.82
DT, SUBSTEPS, STEPS = 0.1, 10, 40
TOLERANCE = 0.06


def rates(state, force):
    """The state is (position, velocity, angular velocity, angle); an angle of zero hangs down."""
    _, v, omega, theta = state
    s, c, push = jnp.sin(theta), jnp.cos(theta), force - FRICTION * v
    mass = 4 * (CART + POLE) - 3 * POLE * c**2
    swing = POLE * LENGTH * omega**2 * s
    acceleration = (2 * swing + 3 * POLE * GRAVITY * s * c + 4 * push) / mass
    spin = -(3 * swing * c + 6 * (CART + POLE) * GRAVITY * s + 6 * push * c) / (LENGTH * mass)
    return jnp.stack([v, acceleration, spin, omega])


@jax.jit
def plant(state, u):
    """One step with the force held, by Runge-Kutta."""
    h = DT / SUBSTEPS

    def substep(_, x):
        k1 = rates(x, u[0])
        k2 = rates(x + h / 2 * k1, u[0])
        k3 = rates(x + h / 2 * k2, u[0])
        k4 = rates(x + h * k3, u[0])
        return x + h / 6 * (k1 + 2 * k2 + 2 * k3 + k4)

    return jax.lax.fori_loop(0, SUBSTEPS, substep, state)


def swing_up_task(steps=STEPS):
    # The tip's offset from the goal is linear in the features (position, velocity, spin, sine, cosine).
    tip = np.array([[1, 0, 0, LENGTH, 0], [0, 0, 0, 0, LENGTH]])
    near_goal = control.SaturatingCost(target=[0, 0, 0, 0, -1], weight=tip.T @ tip / 0.25**2)
    return control.Task(
        cost=control.Chain(control.AngleFeatures([3]), near_goal),
        initial_mean=np.zeros(4),
        initial_cov=0.1**2 * np.eye(4),
        R=0.01**2 * np.eye(4),
        steps=steps,
        input_limit=10,
        angles=[3],
    )


def tip_is_up(states):
    position, _, _, angle = np.moveaxis(states, -1, 0)
    return np.hypot(position + LENGTH * np.sin(angle), LENGTH * (1 + np.cos(angle))) < TOLERANCE


if __name__ == "__main__":
    learn_and_report(__doc__, plant, swing_up_task, tip_is_up, trials=6, steps=26, dt=DT)
