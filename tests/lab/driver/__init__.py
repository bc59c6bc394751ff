"""Stand-ins for NVIDIA's two driver libraries, on which the real dask-cuda starts.

They hold no memory and run no kernel, so they show which GPU a worker takes, but no RMM pool or transfer.
"""

import subprocess
from pathlib import Path


def build(directory):
    """Returns the variables that put the stand-ins to use."""
    directory.mkdir(exist_ok=True)
    for source, library in (("nvml.c", "libnvidia-ml.so.1"), ("cuda.c", "libcuda.so.1")):
        flags = ["-shared", "-fPIC", "-Wall", "-Werror", "-Wl,-Bsymbolic", f"-Wl,-soname,{library}"]
        subprocess.run(["gcc", *flags, "-o", directory / library, Path(__file__).with_name(source)], check=True)
    return {"LD_LIBRARY_PATH": str(directory), "UCX_MODULES": "^cuda"}
