"""Compiling for an H100 on a machine that has none, and reading the compiled program.

It needs Linux, `jax[cuda13]`, and `JAX_PLATFORMS=cpu`. The compiler is the real one, down to machine code.
"""

import functools
import importlib.resources
import math
import mmap
import re
import time
from typing import NamedTuple

import jax
import numpy as np
from jax.experimental import topologies

_NO_KERNEL = "parameter constant tuple get-tuple-element bitcast opt-barrier after-all async-done copy-done"
_COMPUTATION = re.compile(r"^(ENTRY )?%(\S+) \([^\n]*\{\n(.*?)^\}", re.M | re.S)
_INSTRUCTION = re.compile(r"^\s+(?:ROOT )?%(\S+) = (\(.*?\)|\S+) ([\w-]+)\((.*?)\)(.*)$", re.M)
_ARRAY = re.compile(r"\b(?:pred|[a-z]+(\d+))\[([\d,]*)\]")


class Work(NamedTuple):
    """What one call asks of the card. A call to a library, such as cuBLAS, counts as one launch.

    Attributes:
        launches: Kernels, taking the cheapest branch of each conditional.
        bytes: What those kernels read and write.
        waits: Conditionals and loops of unknown length, at which the card waits for the host.
    """

    launches: float
    bytes: float
    waits: float


class Compiled(NamedTuple):
    work: Work
    step: Work
    scratch_bytes: int
    seconds: float


@functools.cache
def _card():
    """The plugin holds a description of each card that it knows."""
    plugin = importlib.resources.files("jax_plugins.xla_cuda13") / "xla_cuda_plugin.so"
    with plugin.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as binary:
        last_line = binary.find(b'device_description_str: "NVIDIA H100 80GB HBM3"')
        text = binary[binary.rfind(b"gpu_device_info {", 0, last_line) : binary.find(b"\n", last_line)]
    topology = topologies.get_topology_desc(platform="cuda", target_config=text.decode(), topology="1x1x1")
    return jax.sharding.SingleDeviceSharding(topology.devices[0])


def compiled(function, *arguments):
    """Compile for arrays or `ShapeDtypeStruct`s. `step` is the work inside loops, summed over all turns."""
    shapes = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=_card()), arguments)
    began = time.process_time()
    program = jax.jit(function).lower(*shapes).compile()
    seconds = time.process_time() - began
    return Compiled(*read(program.as_text()), program.memory_analysis().temp_size_in_bytes, seconds)


def _size(shape):
    arrays = _ARRAY.findall(shape)
    return sum(int(bits or 8) // 8 * math.prod(map(int, re.findall(r"\d+", axes))) for bits, axes in arrays)


def _effort(rows):
    """For choosing between branches, ten megabytes count as one launch."""
    return rows[0, 0] + rows[0, 1] / 1e7


def read(text):
    """The work of a program in XLA's text form: all of it, and the part inside loops."""
    found = _COMPUTATION.findall(text)
    bodies = {name: _INSTRUCTION.findall(body) for _, name, body in found}

    def called(key, attributes):
        return re.search(rf"{key}=%([\w.-]+)", attributes)[1]

    def traffic(shape, operands, sizes, attributes):
        """A kernel that slices an operand, or updates it in place, touches only the slice."""
        inner = bodies[called("calls", attributes)] if "calls=" in attributes else []
        shapes = {name: _size(shape) for name, shape, *_ in inner}
        total = _size(inner[-1][1]) if inner else _size(shape) + sum(sizes[name] for name in operands)
        for name in (name for name, _, kind, *_ in inner if kind == "parameter"):
            touched, aliases = 0, {name}
            for user, _, kind, used, _ in inner:
                used = re.findall(r"%([\w.-]+)", used)
                if kind == "bitcast" and used[0] in aliases:
                    aliases.add(user)
                elif kind == "dynamic-update-slice" and used[0] in aliases:
                    total += shapes[used[1]] - shapes[name]
                elif aliases.intersection(used):
                    touched += shapes[user if kind in ("slice", "dynamic-slice", "gather") else name]
            total += min(touched, shapes[name])
        return total

    @functools.cache
    def work(computation):
        """Two rows: all the work, and that inside loops."""
        total, sizes = np.zeros((2, 3)), {name: _size(shape) for name, shape, *_ in bodies[computation]}
        for _, shape, kind, operands, attributes in bodies[computation]:
            if kind == "while":
                turns = re.search(r'known_trip_count":\{"n":"(\d+)', attributes)
                body = work(called("body", attributes))[0]
                total += int(turns[1]) * body if turns else body + np.array([0, 0, 1])
            elif kind == "conditional":
                names = re.findall(r"%([\w.-]+)", attributes.split("metadata=")[0])
                total += min((work(name) for name in names if name in bodies), key=_effort)
                total[0, 2] += 1
            elif kind == "call":
                total += work(called("to_apply", attributes))
            elif kind == "fusion-done":  # Its start has moved the bytes.
                total[0, 0] += 1
            elif kind not in _NO_KERNEL.split():
                total[0] += 1, traffic(shape, re.findall(r"%([\w.-]+)", operands), sizes, attributes), 0
        return total

    return [Work(*row) for row in work(next(name for entry, name, _ in found if entry)).tolist()]
