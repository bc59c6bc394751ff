"""Stand-ins for NVIDIA's two driver libraries, and for rmm.

The real dask-cuda runs on them, and UCX's real cuda_copy and cuda_ipc move their memory. There are no kernels and
no GPUDirect. The top of each file says what it does, and which variables steer it.
"""

import shutil
import subprocess
from pathlib import Path

HERE = Path(__file__).parent


def build(directory):
    """Returns the variables that put the stand-ins to use."""
    directory.mkdir(exist_ok=True)
    for source, library in (("nvml.c", "libnvidia-ml.so.1"), ("cuda.c", "libcuda.so.1")):
        flags = ["-shared", "-fPIC", "-Wall", "-Werror", "-Wl,-Bsymbolic", f"-Wl,-soname,{library}"]
        subprocess.run(["gcc", *flags, "-o", directory / library, HERE / source], check=True, timeout=120)
    shutil.copy(HERE / "rmm.py", directory)
    return {"LD_LIBRARY_PATH": str(directory), "PYTHONPATH": str(directory)}
