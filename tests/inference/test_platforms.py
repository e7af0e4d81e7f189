"""Several devices and processes, on the CPU."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import jax
import pytest
from oracle import random_arrays, random_data

import jplg

pytestmark = pytest.mark.slow


def test_a_second_call_does_not_compile(caplog):
    jplg.log_likelihood(jplg.LDS(**random_arrays(0)), [random_data(0, (length, 2)) for length in (21, 19)])
    with jax.log_compiles():
        for lengths in [(21, 19), (18, 23)]:
            jplg.log_likelihood(
                jplg.LDS(**random_arrays(1)), [random_data(1, (length, 2)) for length in lengths]
            )
    assert "Compiling" not in caplog.text


def launch(*arguments):
    script = Path(__file__).with_name("sharded_program.py")
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(sys.path),
        "JAX_ENABLE_COMPILATION_CACHE": "false",
    }
    return subprocess.Popen([sys.executable, script, *arguments], env=environment)


@pytest.mark.parametrize("axes", ["Auto", "Explicit"])
def test_several_devices(axes):
    assert launch(axes).wait() == 0


def test_two_processes():
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    processes = [launch("Auto", address, str(rank)) for rank in range(2)]
    try:
        assert [process.wait() for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
