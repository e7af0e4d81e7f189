"""A step's gradient by its noises, which float32 may not hold in covariance form.

A slack loses digits with the covariance's condition number, and a root with its square root. Since results
depend on the covariance alone, the derivative by the root gives a second answer. That one loses digits
along a small pivot instead, so it is taken only where the two differ by more than its own rounding.
The manual's page on derivatives has the algebra, and native/halves.h has the same adjoints.

Each function gives what to add to a step's new "root" and "slack". That to the root is zero, and is there to
be given the root's derivative.
"""

import jax
import jax.numpy as jnp

from jplg._jax.deferred import Arrays, Operation, Shapes, Target, call
from jplg._jax.vanishing import change
from jplg.core import lanes
from jplg.core.factored import SMALLEST_PIVOT
from jplg.core.lanes import Matrix, Vector, diagonal, matmul, matvec, plus_transpose, transpose
from jplg.core.rounding import EPS
from jplg.core.triangular import invert_lower

_RESOLVED = 1e-5
"""A pivot that is a smaller share of its row has too few digits."""

_UNDERFLOW = 1e-13
"""Near this size a row's squares underflow, and it is not rotated."""

_ROUNDING = 4 * EPS


def of_reading_noise(slack: Matrix, noise: Matrix, gain: Matrix, root: Matrix, rotation: Matrix) -> Arrays:
    """`gain slack gainᵀ`, for that noise's whitened slack and root. The others are fields of `Rotated`."""
    given = {"slack": slack, "noise": noise, "gain": gain, "root": root, "rotation": rotation}
    return call(_ReadingNoise(), given, _shapes(given))


def of_process_noise(slack: Matrix, noise: Matrix, root: Matrix) -> Arrays:
    """Zeros, since the state's slack holds that noise's already. The state's rows of `root` come first."""
    n = root.shape[1]
    given = {"slack": slack[:n, :n], "noise": noise[:n], "root": root}
    return call(_ProcessNoise(), given, _shapes(given))


def _shapes(arguments: Arrays) -> Shapes:
    root, shared = arguments["root"], jnp.broadcast_shapes(*(a.shape[2:] for a in arguments.values()))
    cores = {"root": root.shape[:2], "slack": (len(root),) * 2}
    return {name: jax.ShapeDtypeStruct(core + shared, root.dtype) for name, core in cores.items()}


def _zeros(arguments: Arrays) -> Arrays:
    return jax.tree.map(jnp.zeros_like, _shapes(arguments))


def _sizes(rows: Matrix) -> Vector:
    return jnp.abs(rows).sum(1)


class _ReadingNoise(Operation):
    def define(self, target: Target, arguments: Arrays, record: Arrays) -> Arrays:
        zeros, slack = _zeros(arguments), change(lanes.sandwich(arguments["gain"], arguments["slack"]))
        return zeros | {"slack": zeros["slack"] + slack}

    def pull_back(
        self, target: Target, arguments: Arrays, record: Arrays, cotangents: Arrays, wanted: Shapes
    ) -> Arrays | None:
        if len(cotangents) < 2:
            return None
        noise, gain, root, rotation = (arguments[name] for name in ("noise", "gain", "root", "rotation"))
        m, inverse, by_root = len(noise), invert_lower(noise, diagonal(noise) > _RESOLVED), cotangents["root"]
        overlap = matmul(transpose(rotation[:, m:]), rotation[:, :m])
        columns = matmul(overlap, matmul(transpose(inverse), inverse))  # The gain is nearly `root @ columns`.
        pulled = matmul(transpose(gain), plus_transpose(cotangents["slack"]) / 2)
        first = matmul(pulled, gain)
        second = matmul(matmul(transpose(gain), by_root), columns) / 2 + matmul(
            pulled, gain - matmul(root, columns)
        )
        terms = matvec(jnp.abs(transpose(gain)), _sizes(by_root))[:, None] * _sizes(transpose(columns))[None]
        found = jnp.where(jnp.abs(second - first) > _ROUNDING * terms, second, first)
        return {"slack": lanes.summed_to(found, wanted["slack"].shape)}


class _ProcessNoise(Operation):
    def define(self, target: Target, arguments: Arrays, record: Arrays) -> Arrays:
        return _zeros(arguments)

    def pull_back(
        self, target: Target, arguments: Arrays, record: Arrays, cotangents: Arrays, wanted: Shapes
    ) -> Arrays:
        if len(cotangents) < 2:
            return {}
        root, n, noise = arguments["root"], len(arguments["slack"]), _sizes(arguments["noise"])
        by_root, by_slack, sizes = (
            cotangents["root"][:n],
            plus_transpose(cotangents["slack"])[:n],
            _sizes(root),
        )
        inverse = invert_lower(root[:n], diagonal(root[:n]) > _RESOLVED * sizes[:n] + _UNDERFLOW)
        apart, columns = matmul(by_root - matmul(by_slack, root), inverse) / 2, _sizes(transpose(inverse))
        # Only noise bounds the inverse, so it serves the states that are nowhere known far better than that.
        bounded = (noise > 0) & (SMALLEST_PIVOT * noise * columns < 1)
        # In units of the states' deviations, rounding is about the same in every row.
        terms = ((_sizes(by_root) + matvec(jnp.abs(by_slack), sizes)) * sizes[:n]).max(0) * columns[None]
        found = jnp.where(bounded[None] & (jnp.abs(apart) * sizes[:n, None] > _ROUNDING * terms), apart, 0)
        return {"slack": lanes.summed_to(found, wanted["slack"].shape)}
