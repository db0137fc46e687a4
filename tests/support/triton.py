"""A real Triton with its Python backend, put together from the `nvidia-pytriton` wheel."""

import os
import shlex
import shutil
import subprocess

from tests.support import tool

ADD_CONFIG = """
name: "named-by-its-author"
backend: "python"
input [{ name: "x", data_type: TYPE_FP32, dims: [-1] }]
output [{ name: "y", data_type: TYPE_FP32, dims: [-1] }]
"""
ADD_CODE = """
import pathlib, time
import triton_python_backend_utils as utils

class TritonPythonModel:
    def initialize(self, args):
        {on_load}

    def execute(self, requests):
        inputs = [utils.get_input_tensor_by_name(each, "x").as_numpy() for each in requests]
        return [utils.InferenceResponse([utils.Tensor("y", x + {amount})]) for x in inputs]
"""


def install(folder):
    """Writes a `tritonserver` that needs no more set-up, and returns the folder to put on PATH."""
    python = tool("triton/bin/python")
    asked = "import sys, sysconfig as s; print(s.get_path('platlib'), sys.base_prefix, sep='\\n')"
    packages, prefix = subprocess.check_output([python, "-c", asked], text=True).splitlines()
    server = f"{packages}/pytriton/tritonserver"
    backend = folder / "backends/python"
    shutil.copytree(f"{server}/backends/python", backend)
    shutil.copy(f"{server}/python_backend_stubs/3.11/triton_python_backend_stub", backend)

    libraries = os.pathsep.join([f"{prefix}/lib", f"{packages}/nvidia_pytriton.libs"])
    argv = [f"{server}/bin/tritonserver", f"--backend-directory={backend.parent}"]
    program = folder / "bin/tritonserver"
    program.parent.mkdir()
    program.write_text(
        "#!/bin/sh\n"
        f"export LD_LIBRARY_PATH={shlex.quote(libraries)}\n"
        f'export PATH={shlex.quote(str(python.parent))}:"$PATH"\n'
        # The default is 64 MiB for each model, all of a container's /dev/shm.
        f'exec {shlex.join(argv)} --backend-config=python,shm-default-byte-size=1048576 "$@"\n'
    )
    program.chmod(0o755)
    return program.parent


def write_adder(folder, amount, on_load="pass"):
    """A model whose output `y` is its input `x` plus `amount`."""
    (folder / "1").mkdir(parents=True)
    (folder / "config.pbtxt").write_text(ADD_CONFIG)
    (folder / "1/model.py").write_text(ADD_CODE.format(amount=amount, on_load=on_load))
    return folder
