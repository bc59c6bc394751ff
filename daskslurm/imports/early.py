"""The command's Python starts while the workers do. It imports its script's first libraries, and waits for the head.

Python itself then runs the script, so that its arguments, its `__main__` and its tracebacks are the usual ones.
"""

import json
import os
import sys
from types import SimpleNamespace
from typing import Any, NoReturn

# It holds a pipe's descriptor and the import statements. daskslurm.pth calls `install` in a Python that has it.
VARIABLE = "DASKSLURM_EARLY_START"


def install() -> None:
    pipe, statements = json.loads(os.environ.pop(VARIABLE))
    has_waited = False

    def path_hook(path: str) -> NoReturn:
        """Python's last step before it runs a script is to ask each path hook whether that is an archive."""
        nonlocal has_waited
        if not has_waited and os.path.abspath(path) == os.path.abspath(sys.argv[0]):
            has_waited = True
            try:
                _import_and_wait(pipe, statements)
            except OSError as error:
                print(f"daskslurm: cannot start {sys.executable}: {error}", file=sys.stderr, flush=True)
                os._exit(1)
            except BaseException:  # It was interrupted, or the head has died. Python would go on to run the script.
                os._exit(1)
        raise ImportError

    sys.path_hooks.insert(0, path_hook)


def _import_and_wait(pipe: int, statements: str) -> None:
    environ = dict(os.environ)
    try:
        needs_fresh_python = not _modules_beside_script().isdisjoint(_import(statements))
    except (Exception, SystemExit):
        needs_fresh_python = True
    with open(pipe) as head:
        variables = json.load(head)  # This raises if the head has died.
    if needs_fresh_python:  # It reports the error, or imports the user's module in place of a library's.
        os.execve(sys.executable, sys.orig_argv, environ | variables)
    os.environ.update(variables)


def _import(statements: str) -> set[str]:
    """Run the statements. Return the names of all modules that this process has looked for, found or not."""
    names = set(sys.modules) - {"__main__"}
    recorder: Any = SimpleNamespace(find_spec=lambda name, *_: names.add(name))
    sys.meta_path.insert(0, recorder)
    exec(statements, {})
    sys.meta_path.remove(recorder)
    return names


def _modules_beside_script() -> set[str]:
    names = os.listdir(os.path.dirname(os.path.realpath(sys.argv[0])))
    return {name.partition(".")[0] for name in names if "." not in name or name.endswith((".py", ".pyc", ".so"))}
