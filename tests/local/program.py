"""Running the installed command line."""

import subprocess
import sys
from pathlib import Path

PROGRAM = str(Path(sys.executable).with_name("daskslurm"))
SMALL = ("--local", "--device=cpu", "--workers-per-node=1")


def run(*arguments, status=0, **options):
    done = subprocess.run([PROGRAM, *map(str, arguments)], capture_output=True, text=True, timeout=180, **options)
    assert done.returncode == status, done.stdout + done.stderr
    return done
