"""The arithmetic of `add_noise` and `condition`, as one operation: in JAX, and on the native kernel.

Its values come from one rotation. Its derivatives hold that rotation fixed, so they need it as their record.

The derivatives are terms that are zero in value, and account exactly for a change of the arguments. The
manual's page on derivatives derives them, and the names here are that page's. Arrays are in lanes.
"""

import dataclasses
import math
from collections.abc import Collection
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jplg._jax.compiling import stored_cotangent
from jplg._jax.deferred import Arrays, Operation, Shapes, Target, call
from jplg._jax.vanishing import change, first_order, first_order_vector, quadratic, second_order
from jplg._native.lanes import CONDITIONS, SLOPE, TRIANGULAR, operate
from jplg.core import lanes
from jplg.core.factored import ORDER
from jplg.core.lanes import Matrix, Scalar, Vector, matmul, matvec, outer, plus_transpose, transpose
from jplg.core.noise_gradient import of_process_noise, of_reading_noise
from jplg.core.rounding import is_checked
from jplg.core.triangular import invert_lower, triangularize


class Rotated(NamedTuple):
    """What a step's rotation finds. All of it is constant, and missing readings have zero rows and columns.

    Attributes:
        innovation_root: The Cholesky factor of the innovation's covariance.
        whitener: Its inverse.
        gain: The covariance of the other variables with the residual.
        root: Their root, given the readings.
        rotation: The rows of the rotation that multiply the old root: the columns that go with `gain` and
            `root`...
        rotation_leftover: ...and with `leftover`.
        leftover: More columns of that root, for the last variables, whose noise had no column.
    """

    innovation_root: Matrix
    whitener: Matrix
    gain: Matrix
    root: Matrix
    rotation: Matrix
    rotation_leftover: Matrix
    leftover: Matrix


class Corrections(NamedTuple):
    """What to add to each result of a measurement update."""

    mean: Vector
    root: Matrix
    slack: Matrix
    residual: Vector
    log_scale: Scalar
    whitener: Matrix
    gain: Matrix


def of_transform(matrix: Matrix, slack: Matrix) -> Matrix:
    """matrix slack matrixᵀ."""
    return first_order(transpose(first_order(slack, transpose(matrix))), transpose(matrix))


def of_rotation(root: Matrix, slack: Matrix, found: Rotated, order: int) -> tuple[Matrix, Matrix]:
    """Rotate a change of `root` as its value was. Gives the change of the new root, and the new slack."""
    moved = change(root)
    # The change has columns that the triangle has no room for. They enter the covariance directly.
    if order > 1:
        slack = slack + quadratic(moved, found.rotation_leftover)
    if extra_rows := len(found.leftover):
        cross = first_order(moved, outer(found.rotation_leftover, found.leftover))
        slack = slack + plus_transpose(lanes.pad(cross, columns=(len(slack) - extra_rows, 0)))
    return stored_cotangent(first_order(moved, found.rotation)), slack


def of_update(
    root: Matrix,
    slack: Matrix,
    source: tuple[Matrix, Matrix] | None,
    found: Rotated,
    residual: Vector,
    order: int,
    sensor: tuple[Matrix, Matrix] | None = None,
) -> Corrections:
    """The corrections to a measurement update.

    Args:
        root: The root of the readings and the other variables, before their noise is added.
        slack: Their slack with the noise's, less the part that `source` gives.
        source: That part, as a matrix and the slack that it maps. Whitening the matrix first keeps
            derivatives accurate for nearly collinear sensors.
        found: The rotation that gave the update's values.
        residual: The whitened innovation.
        order: Up to which they must be exact.
        sensor: The root and the slack of the readings' noise, if `slack` leaves that out too, for
            `jplg.core.noise_gradient`.
    """
    m = len(residual)
    whitener, gain, posterior_root = found.whitener, found.gain, found.root

    def whiten(rows: Matrix) -> tuple[Matrix, Matrix]:
        return matmul(whitener, rows[:m]), rows[m:]

    def decouple(whitened: Matrix, others: Matrix) -> Matrix:
        """To the residual and the estimation error, which are independent until the arguments move."""
        whitened = stored_cotangent(whitened)
        return stored_cotangent(lanes.join([whitened, others - matmul(gain, whitened)], 0))

    one_side = whiten(transpose(decouple(*whiten(slack))))
    if source:
        # The gain comes after the matrix, on one side and then on the other. Multiplied out, the closed
        # loop would have rounding as large as the gain in every direction, which would compound.
        matrix = transpose(lanes.join(list(whiten(source[0])), 0))
        mapped = transpose(first_order(source[1], matrix))
        mapped = transpose(first_order(decouple(mapped[:m], mapped[m:]), matrix))
        one_side = one_side[0] + mapped[:m], one_side[1] + mapped[m:]
    moved, slack = of_rotation(decouple(*whiten(root)), change(decouple(*one_side)), found, order)
    # The residual now has covariance I + excess, and covariance `cross` with the error.
    cross = moved[m:, :m] + transpose(first_order(moved[:m, m:], transpose(posterior_root))) + slack[m:, :m]
    excess, slack, root = plus_transpose(moved[:m, :m]) + slack[:m, :m], slack[m:, m:], moved[m:, m:]
    if sensor:
        own = of_transform(whitener, sensor[1])
        excess, cross = excess + own, cross - transpose(first_order(own, transpose(gain)))
        more = of_reading_noise(own, matmul(whitener, sensor[0]), gain, posterior_root, found.rotation)
        root, slack = root + more["root"], slack + more["slack"]
    if order > 1:
        products = second_order(moved, moved[:m])
        excess, cross = excess + products[:m], cross + products[m:]
    # So whiten it again, and condition on it in covariance form.
    correction = _whitening_correction(excess, order)
    extra_residual, log_scales = first_order_vector(correction, residual), lanes.diagonal(correction)
    unwhiten = excess + transpose(correction)  # It turns the old gain into one for the new residual.
    if order > 1:
        cross, residual = cross + second_order(cross, correction), residual + extra_residual
        slack = slack + second_order(moved[m:, :m], moved[m:, :m]) - second_order(cross, cross)
        unwhiten, log_scales = unwhiten + second_order(excess, correction), jnp.log1p(log_scales)
    return Corrections(
        mean=first_order_vector(cross, residual),
        root=root,
        slack=slack,
        residual=extra_residual,
        log_scale=change(log_scales).sum(0),
        whitener=first_order(correction, whitener),
        gain=transpose(first_order(transpose(unwhiten), transpose(gain))) + cross,
    )


def _whitening_correction(excess: Matrix, order: int) -> Matrix:
    """The lower-triangular Y for which (I + Y)(I + excess)(I + Y)ᵀ = I. Each pass gains an order."""
    correction = -lanes.lower_half(excess)
    for _ in range(order - 1):
        product = second_order(correction, excess)
        rest = product + second_order(excess + correction + product, correction)
        correction = -lanes.lower_half(excess + rest)
    return correction


_RECORD = {"factors": Rotated._fields[:5], "rest": Rotated._fields[5:]}
"""The record is two arrays, since a loop stores each array by a kernel of its own."""


def step(arguments: Arrays, coupled: int = 0, jointly: bool = False, triangular: bool = False) -> Arrays:
    """The fields of `Conditioned` by name, or without readings the `root` and the `slack`.

    The arguments are `noise_root` and `noise_slack`; the joint `root`, or the `source_root` that a `matrix`
    maps; a `slack`, which that matrix maps too; and any `innovation`, with what is `seen` and the others'
    `mean`.
    """
    m, (noisy, pivots) = len(arguments.get("seen", ())), arguments["noise_root"].shape[:2]
    root = arguments["root" if "root" in arguments else "source_root"]
    rows = len(root) if "root" in arguments else len(arguments["matrix"]) + jointly * len(root)
    sensors_only = noisy < rows
    pivots, width = (
        rows if sensors_only and triangular else pivots,
        root.shape[1] + coupled * (not sensors_only),
    )
    columns, spare = (pivots - m, width) if pivots > m else (width, 0)
    rotation = [(root.shape[1], m + columns), (root.shape[1], spare), ((rows - pivots) * (pivots > m), spare)]
    cores = Rotated._make([(m, m), (m, m), (rows - m, m), (rows - m, columns), *rotation])
    own = {name: a.shape[1:] for name in ("mean", "innovation") if (a := arguments.get(name)) is not None}
    shared = jnp.broadcast_shapes(
        *(a.shape[1 + (name != "seen") :] for name, a in arguments.items() if name not in own)
    )
    operation = _Step(cores, shared, jnp.broadcast_shapes(shared, *own.values()), coupled, jointly, pivots)
    return call(
        operation,
        arguments,
        {name: jax.ShapeDtypeStruct(a, root.dtype) for name, a in operation.shapes.items()},
    )


def _checks_noises(arguments: Arrays) -> bool:
    """Whether to use `jplg.core.noise_gradient`. Sigma points take the process noise by the root anyway."""
    return is_checked(arguments["slack"]) and ("seen" in arguments or "source_root" in arguments)


@dataclasses.dataclass(frozen=True)
class _Step(Operation):
    """`cores` has the shapes of the rotation's parts. Covariances have the lanes `shared`, means `own`."""

    cores: Any
    shared: tuple[Any, ...]
    own: tuple[Any, ...]
    coupled: int
    jointly: bool
    pivots: int

    replays = True

    @property
    def shapes(self) -> dict[str, tuple[Any, ...]]:
        (others, m), parts = self.cores.gain, self.cores._asdict()
        cores = {"root": parts["root"], "slack": (others, others)}
        if not m:
            return {name: core + self.shared for name, core in cores.items()}
        cores |= {name: parts[name] for name in ("leftover", "whitener", "gain", "innovation_root")} | {
            "log_scale": ()
        }
        means = {"mean": (others, *self.own), "residual": (m, *self.own)}
        return {name: core + self.shared for name, core in cores.items()} | means

    def recorded(self, arguments: Shapes, moving: Collection[str]) -> Shapes:
        sizes = {
            name: sum(math.prod(getattr(self.cores, a)) for a in parts) for name, parts in _RECORD.items()
        }
        dtype = arguments["slack"].dtype
        return {
            name: jax.ShapeDtypeStruct((size, *self.shared), dtype) for name, size in sizes.items() if size
        }

    def linearize(self, target: Target, arguments: Arrays, record: Arrays) -> Arrays:
        return self.define(target, arguments, record, order=1)

    def define(self, target: Target, arguments: Arrays, record: Arrays, order: int = ORDER) -> Arrays:
        found = self._unpacked(target, record) if record else self._rotated(arguments)
        values, root, m = self._values(arguments, found), self._root(arguments), len(found.whitener)
        noise, slack, source, sensor = arguments["noise_root"], arguments["noise_slack"], None, None
        if (checks := order == 1 and _checks_noises(arguments)) and m:
            sensor, others = (lax.stop_gradient(noise[:m, :m]), slack[:m, :m]), np.arange(len(slack)) >= m
            slack = jnp.where(lanes.pattern(others[:, None] | others, slack) > 0, slack, 0)
        slack = lanes.pad(slack, *[(0, len(root) - len(slack))] * 2)
        if "matrix" in arguments:
            source = self._matrix(arguments), arguments["slack"]
        else:
            slack = slack + arguments["slack"]
        if "seen" in arguments:
            zeros = of_update(root, slack, source, found, values["residual"], order, sensor)._asdict()
        else:
            slack = slack if source is None else slack + of_transform(*source)
            zeros = dict(zip(("root", "slack"), of_rotation(root, slack, found, order), strict=True))
        if checks and min(len(noise), self.pivots) > m:
            more = of_process_noise(
                arguments["noise_slack"][m:, m:], lax.stop_gradient(noise[m:]), found.root
            )
            zeros |= {name: zeros[name] + a for name, a in more.items()}
        return {name: a + zeros[name] if name in zeros else a for name, a in values.items()}

    def evaluate(self, target: Target, arguments: Arrays, wanted: Shapes) -> Arrays:
        if record := {name: a for name in _RECORD if (a := arguments.get(f"recorded {name}")) is not None}:
            return self._values(arguments, self._unpacked(target, record)) | record
        if self._suits_kernel(target, arguments):
            return self._on_kernel(target, arguments, wanted)
        found = self._rotated(arguments, tracks=not wanted.keys().isdisjoint(_RECORD))
        for name in sorted(_RECORD.keys() & wanted.keys()):
            parts = [lanes.spread(getattr(found, part), 2, self.shared) for part in _RECORD[name]]
            record[name] = jnp.concatenate([a.reshape(math.prod(a.shape[:2]), *self.shared) for a in parts])
        return self._values(arguments, found) | record

    def _matrix(self, arguments: Arrays) -> Matrix:
        matrix = arguments["matrix"]
        return lanes.join([matrix, lanes.eye(matrix.shape[1], matrix)], 0) if self.jointly else matrix

    def _root(self, arguments: Arrays) -> Matrix:
        if "root" in arguments:
            return arguments["root"]
        image = matmul(arguments["matrix"], root := arguments["source_root"])
        return lanes.join([image, root], 0) if self.jointly else image

    def _rotated(self, arguments: Arrays, tracks: bool = True) -> Rotated:
        arguments = lax.stop_gradient(arguments)
        root, noise, (_, m) = self._root(arguments), arguments["noise_root"], self.cores.gain
        body, seen = root, arguments.get("seen")
        if self.coupled:
            # A missing reading is skipped. Its column of noise may still drive later rows, so it is kept for
            # them.
            below = lanes.pattern(np.tri(len(noise), self.coupled, -1), noise) > 0
            skipped = jnp.where(below & ~arguments["seen"][None, : self.coupled], noise[:, : self.coupled], 0)
            if len(noise) < len(root):
                noise = triangularize(noise, skipped, seen).lower
            else:
                body = lanes.join([root, skipped], 1)
        head = lanes.pad(noise, (0, len(root) - len(noise)), (0, self.pivots - noise.shape[1]))
        lower, leftover, rotation, rest = triangularize(head, body, seen, root.shape[1] * tracks)
        innovation_root = whitener = lower[:m, :m]
        if seen is not None:
            innovation_root = jnp.where(seen[:, None], innovation_root, 0)
            whitener = invert_lower(innovation_root, seen)
        if self.pivots > m:
            return Rotated(innovation_root, whitener, lower[m:, :m], lower[m:, m:], rotation, rest, leftover)
        # Only the readings were triangularised, and the remaining columns are the others' root.
        rotation = lanes.join([rotation, rest], 1)
        return Rotated(
            innovation_root, whitener, lower[m:], leftover, rotation, rest[:, :0], leftover[:0, :0]
        )

    def _unpacked(self, target: Target, record: Arrays) -> Rotated:
        found = {}
        for name, parts in _RECORD.items():
            packed = record.get(name, record["factors"][:0])
            ends = np.cumsum([math.prod(getattr(self.cores, part)) for part in parts])
            for part, entries in zip(parts, jnp.split(packed, ends[:-1]), strict=True):
                found[part] = entries.reshape(getattr(self.cores, part) + packed.shape[1:])
        if target.path == "entries":
            triangles = ["whitener", *["root"] * (self.pivots > len(found["whitener"]))]
            found |= {name: lanes.tril(found[name]) for name in triangles}
        return Rotated(**found)

    def _values(self, arguments: Arrays, found: Rotated) -> Arrays:
        values = found._asdict() | {"slack": jnp.zeros((), found.root.dtype)}
        if (seen := arguments.get("seen")) is not None:
            values["residual"] = residual = matvec(
                found.whitener, jnp.where(seen, arguments["innovation"], 0)
            )
            values["mean"] = arguments["mean"] + matvec(found.gain, residual)
            deviations = math.sqrt(2 * math.pi) * lanes.diagonal(found.innovation_root)
            values["log_scale"] = -jnp.log(jnp.where(seen, deviations, 1)).sum(0)
        return {name: jnp.broadcast_to(values[name], shape) for name, shape in self.shapes.items()}

    def _suits_kernel(self, target: Target, arguments: Arrays) -> bool:
        """It takes a half step of a nonlinear filter. A linear model has a whole pass there."""
        (others, m), noise = self.cores.gain, arguments["noise_root"].shape[:2]
        conditions = noise == (m, m) and others > 0 and (self.jointly or "matrix" not in arguments)
        return (
            target.path == "native"
            and self.shared == self.own
            and (conditions if m else noise == (others,) * 2)
        )

    def _options(self, arguments: Arrays) -> int:
        m = self.cores.gain[1]
        return SLOPE * ("source_root" in arguments) + CONDITIONS * (m > 0) + TRIANGULAR * (self.pivots > m)

    def _on_kernel(self, target: Target, arguments: Arrays, wanted: Shapes) -> Arrays:
        dtype, depth, shapes = arguments["slack"].dtype, len(self.own), self.shapes
        records = not wanted.keys().isdisjoint({*_RECORD, "whitener", "gain"})
        record = self.recorded(arguments, ()) if records else {}
        cores = {"root": self.cores.root} | {
            name: record[name].shape[:1] if name in record else (0,) for name in _RECORD
        }
        given = ["matrix", "source_root"] if "source_root" in arguments else ["root"]
        if "seen" in arguments:
            cores |= {
                name: shapes[name][: -depth or None]
                for name in ("mean", "residual", "log_scale", "innovation_root")
            }
        given += ["noise_root", *(["mean", "innovation", "seen"] if "seen" in arguments else [])]
        results = [(core, dtype) for core in cores.values()]
        found = operate("step", [arguments[name] for name in given], results, depth, self._options(arguments))
        values = {name: jnp.zeros(shapes[name], dtype) for name in {"slack", "leftover"} & shapes.keys()}
        values |= dict(zip(cores, found, strict=True))
        return self._unpacked(target, values)._asdict() | values if records else values

    def pull_back(
        self, target: Target, arguments: Arrays, record: Arrays, cotangents: Arrays, wanted: Shapes
    ) -> Arrays | None:
        if not self._suits_kernel(target, arguments) or not cotangents.keys().isdisjoint(
            {"whitener", "gain"}
        ):
            return None
        slack, depth, shapes = arguments["slack"], len(self.own), self.shapes

        def given(arrays: Arrays, name: str, core: tuple[int, ...] = (0, 0)) -> Any:
            return arrays.get(name, jnp.zeros(core + (1,) * depth, slack.dtype))

        operands = [record["factors"], given(arguments, "matrix"), given(arguments, "source_root")]
        names = ["root", "slack", *(["mean", "residual", "log_scale"] if "seen" in arguments else [])]
        operands += [given(cotangents, name, shapes[name][: -depth or None]) for name in names]
        operands += [arguments[name] for name in ("innovation", "seen") if name in arguments]
        checks = "noise_slack" in wanted and _checks_noises(arguments)
        operands.append(given(arguments if checks else {}, "noise_root"))
        image = ["matrix", "source_root"] if "source_root" in arguments else ["root"]
        by = [*image, "slack", "noise_slack", *(["innovation"] if "seen" in arguments else [])]
        results = [(arguments[name].shape[: -depth or None], slack.dtype) for name in by]
        found = dict(
            zip(by, operate("step adjoint", operands, results, depth, self._options(arguments)), strict=True)
        )
        found |= {"mean": cotangents["mean"]} if "mean" in cotangents else {}
        return {name: lanes.summed_to(a, wanted[name].shape) for name, a in found.items() if name in wanted}
