"""Which processes of the command have a handler for a signal. Any other would die of it."""

import re
import signal
from contextlib import suppress
from pathlib import Path

import psutil

# Any other program that has children is taken for a wrapper, as uv and make are. It would pass the signal on, or die.
_RUN_SCRIPTS = re.compile(r"(ba|da|z|k|t?c)?sh|(python|perl)[\d.]*|R|julia")
_CATCH_FOR_THEMSELVES = ("srun", "java", "node")
_MOST_SCRIPT_BYTES = 2**20


def find(pid: int, number: int) -> list[psutil.Process]:
    """Return the topmost processes that handle the signal. A script that traps it passes it on as it sees fit."""
    with suppress(psutil.Error, OSError):
        process = psutil.Process(pid)
        program, children = Path(process.exe()).name, process.children()
        is_the_users = _RUN_SCRIPTS.fullmatch(program) if children else program not in _CATCH_FOR_THEMSELVES
        if is_the_users and _handles(process, number):
            return [process]
        return [found for child in children for found in find(child.pid, number)]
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
    """Return whether the last `trap` for the signal, in the lines that bash has read so far, sets a handler."""
    source = " ".join(bash.cmdline())
    if (script := Path(f"/proc/{bash.pid}/fd/255")).is_file():
        position = int(Path(f"/proc/{bash.pid}/fdinfo/255").read_text().split()[1])
        with script.open(errors="replace") as file:
            source = file.read(min(position, _MOST_SCRIPT_BYTES))
    name = signal.Signals(number).name.removeprefix("SIG")
    action = r"""('[^']*'|"(?:[^"\\]|\\.)*"|[^\s'"]+)"""
    trap = rf"\btrap +(?:-- +)?{action}(?: +\w+)* +(?:SIG)?(?:{name}|{number})\b"
    actions = re.findall(trap, re.sub(r"(?m)^\s*#.*", "", source))
    return bool(actions) and actions[-1] != "-"
