"""head_start.py DESCRIPTOR SCRIPT [ARGUMENT...]

Runs a script's first imports while the cluster starts, and the script once it is ready, as `python SCRIPT` would.
"""

import sys

if __name__ == "__main__" and not sys.flags.safe_path:
    del sys.path[0]  # this directory, whose modules would shadow others

import builtins
import gc
import json
import os
import signal
import types
from contextlib import suppress
from importlib.machinery import SourceFileLoader
from typing import Any, BinaryIO


def _receive(head: BinaryIO) -> Any:
    for line in head:
        if line.strip():
            return json.loads(line)
    os._exit(1)  # the cluster never became ready


def _wait_for_cluster(descriptor: int) -> None:
    os.set_inheritable(descriptor, False)
    # Some sites send these to every process of a job, and the script has had no chance to handle them.
    before = {number: signal.signal(number, lambda *_: None) for number in (signal.SIGUSR1, signal.SIGUSR2)}
    with open(descriptor, "rb") as head:
        opening = _receive(head)["source"]
        gc.disable()  # it finds nothing during imports
        with suppress(Exception):  # the script meets it again, and then the traceback names its line
            exec(opening, {})
        gc.enable()
        os.environ.update(_receive(head)["environ"])
    for number, handler in before.items():
        signal.signal(number, handler)
    if config := sys.modules.get("dask.config"):
        config.update(config.config, config.collect(paths=[]))


def _become(script: str) -> str:
    """Returns the script's path, as Python spells it."""
    sys.orig_argv[-len(sys.argv) :] = sys.argv[2:]
    del sys.argv[:2]
    main, file = types.ModuleType("__main__"), os.path.join(os.getcwd(), script)
    vars(main).update(__file__=file, __cached__=None, __builtins__=builtins, __annotations__={})
    main.__loader__ = SourceFileLoader("__main__", file)
    sys.modules["__main__"] = main
    return file


if __name__ == "__main__":
    _descriptor = int(sys.argv[1])
    _file = _become(sys.argv[2])
    _wait_for_cluster(_descriptor)
    if not sys.flags.safe_path:  # only now, or a library's optional import might find a file of the user's
        sys.path.insert(0, os.path.dirname(os.path.realpath(_file)))
    try:
        with open(_file, "rb") as _source:
            _code = compile(_source.read(), _file, "exec", dont_inherit=True)
        exec(_code, vars(sys.modules["__main__"]))
    except BaseException as _error:
        # Python reports it and exits as ever, and only this frame is left out.
        _error.__traceback__ = _error.__traceback__ and _error.__traceback__.tb_next
        raise
