"""Learn to swing up a pendulum whose motor is too weak to lift it, by the same loop as the cart-pole.

    python benchmarks/pendulum.py --seed 0

Success is the rod within 0.1 rad of upright through the last second. The last line printed is JSON.
"""

from swing_up import learn_and_report

# isort: split
import jax
import jax.numpy as jnp
import numpy as np

from jplg import control

MASS, LENGTH, FRICTION, GRAVITY = 1.0, 1.0, 0.01, 9.82
TORQUE = 2.5  # holding the rod level takes 4.9
DT, SUBSTEPS, STEPS = 0.1, 10, 40
TOLERANCE = 0.1


def rates(state, torque):
    """The state is (angular velocity, angle) of a uniform rod; an angle of zero hangs down."""
    omega, theta = state
    total = torque - FRICTION * omega - MASS * GRAVITY * LENGTH * jnp.sin(theta) / 2
    return jnp.stack([total / (MASS * LENGTH**2 / 3), omega])


@jax.jit
def plant(state, u):
    """One step with the torque held, by the midpoint rule."""
    h = DT / SUBSTEPS
    return jax.lax.fori_loop(0, SUBSTEPS, lambda _, x: x + h * rates(x + h / 2 * rates(x, u[0]), u[0]), state)


def swing_up_task(steps=STEPS):
    # On the features (angular velocity, sine, cosine): the tip's distance from the top, in half lengths.
    near_top = control.SaturatingCost(target=[0, 0, -1], weight=np.diag([0, 4, 4]))
    return control.Task(
        cost=control.Chain(control.AngleFeatures([1]), near_top),
        initial_mean=np.zeros(2),
        initial_cov=0.1**2 * np.eye(2),
        R=0.01**2 * np.eye(2),
        steps=steps,
        input_limit=TORQUE,
        angles=[1],
    )


def rod_is_up(states):
    return np.cos(states[..., 1]) < -np.cos(TOLERANCE)


if __name__ == "__main__":
    learn_and_report(__doc__, plant, swing_up_task, rod_is_up, trials=4, steps=STEPS, dt=DT)
