"""Run a program once for each input file. Here the program is gzip."""

import subprocess
import sys
from pathlib import Path

from distributed import Client


def compress(source, directory):
    target = directory / f"{source.name}.gz"
    with target.open("wb") as output:
        done = subprocess.run(["gzip", "-c", source], stdout=output, stderr=subprocess.PIPE)
    if done.returncode:  # the exception brings the program's message to the job log
        raise RuntimeError(f"gzip exited with {done.returncode}: {done.stderr.decode()}")
    return target


# Absolute paths mean the same in every process.
source, directory = (Path(name).resolve() for name in sys.argv[1:])
directory.mkdir(exist_ok=True)

with Client() as client:
    futures = client.map(compress, sorted(source.iterdir()), directory=directory)
    print(f"compressed {len(client.gather(futures))} files")
