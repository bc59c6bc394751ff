"""Which processes of the command have a handler for a signal. Any other would die of it."""

import re
import signal
from contextlib import suppress
from pathlib import Path

import psutil

# These catch it for ends of their own, or to pass it to processes that may have no handler.
_CATCH_FOR_OTHERS = ("srun", "mpirun", "mpiexec", "mpiexec.hydra", "prterun", "timeout", "java")
_MOST_SCRIPT_BYTES = 2**20


def find(pid: int, number: int) -> list[psutil.Process]:
    """The topmost ones, since a script that traps a signal passes it on as it sees fit."""
    with suppress(psutil.Error, OSError):
        process = psutil.Process(pid)
        if process.name() not in _CATCH_FOR_OTHERS and _handles(process, number):
            return [process]
        return [found for child in process.children() for found in find(child.pid, number)]
    return []


def _handles(process: psutil.Process, number: int) -> bool:
    status = Path(f"/proc/{process.pid}/status").read_text(errors="replace")
    caught = int(status.partition("\nSigCgt:")[2].split()[0], 16)
    if not caught >> (number - 1) & 1:
        return False
    # With an EXIT trap, bash catches every fatal signal, and still dies of it.
    catches_all = Path(process.exe()).name == "bash" and caught >> (signal.SIGXCPU - 1) & 1
    return not catches_all or _sets_trap(process, number)


def _sets_trap(bash: psutil.Process, number: int) -> bool:
    source = " ".join(bash.cmdline())
    if (script := Path(f"/proc/{bash.pid}/fd/255")).is_file():
        with script.open(errors="replace") as file:
            source = file.read(_MOST_SCRIPT_BYTES)
    name = signal.Signals(number).name.removeprefix("SIG")
    action = r"""(?:'[^']*'|"[^"]*"|[^\s'"]+)"""
    return bool(
        re.search(rf"^[^#\n]*\btrap +(?:-- +)?{action}(?: +\w+)* +(?:SIG)?(?:{name}|{number})\b", source, re.MULTILINE)
    )
