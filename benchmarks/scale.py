"""How time and memory grow with the numbers of trajectories, steps and sensors.

Memory is what the compiled program needs beyond its arguments, as XLA plans it.
"""

import argparse

import jax
import jax.numpy as jnp
from timing import describe_device, random_problem, timed

import jplg


def total(arrays, y):
    return jplg.log_likelihood(jplg.LDS(**arrays), y).sum()


def means(arrays, y):
    return jplg.filter(jplg.LDS(**arrays), y).mean


def report(label, function, arrays, y, run=True):
    program = jax.jit(function).lower(arrays, y).compile()
    memory = program.memory_analysis()
    megabytes = (memory.temp_size_in_bytes + memory.output_size_in_bytes) / 1e6
    time = (
        f"{1e9 * timed(program, arrays, y, compiled=False).seconds / y[..., 0].size:10.0f} ns a step"
        if run
        else ""
    )
    print(f"{label:44}{megabytes:8.1f} MB{time}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["growth", "memory", "sensors"])
    parts = parser.parse_args().parts
    jax.config.update("jax_enable_x64", True)
    print(describe_device())
    if "growth" in parts:
        for count, steps in [(2048, 100), (20_480, 100), (2048, 1000)]:
            problem = random_problem(count, steps, 4, 2, gaps=0.1)
            report(f"gradient with gaps, K = {count}, T = {steps}", jax.value_and_grad(total), *problem)
    if "memory" in parts:
        arrays, _ = random_problem(1, 1, 4, 2)
        y = jax.ShapeDtypeStruct((100_000, 1000, 2), jnp.float64)
        report("value, K = 100000, T = 1000", total, arrays, y, run=False)
        report("gradient, K = 100000, T = 1000", jax.value_and_grad(total), arrays, y, run=False)
    if "sensors" in parts:
        for sensors in (50, 500):
            arrays, y = random_problem(64, 200, 4, sensors, gaps=0.1)
            for name, function in (("value", total), ("filtered means", means)):
                report(
                    f"{name}, {sensors} independent sensors", function, arrays | {"R": jnp.eye(sensors)}, y
                )


if __name__ == "__main__":
    main()
