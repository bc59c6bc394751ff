"""The stand-in for rmm against the real wheel, so that what passes on one is at least a valid call of the other."""

import ast
import inspect
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.lab.driver import rmm as stand_in

pytestmark = pytest.mark.rapids


def parameters(function):
    arguments = function.args
    return [(one.arg, one in arguments.kwonlyargs) for one in arguments.args + arguments.kwonlyargs]


def definitions(paths):
    """The compiled classes have no signatures of their own, so these come from the wheel's stubs."""
    found = {}
    for node in (node for path in paths for node in ast.parse(path.read_text()).body):
        if isinstance(node, ast.FunctionDef):
            found[node.name] = parameters(node)
        elif isinstance(node, ast.ClassDef):
            methods = (one for one in node.body if isinstance(one, ast.FunctionDef))
            found |= {f"{node.name}.{method.name}": parameters(method) for method in methods}
    return found


def test_every_public_call_starts_with_the_real_ones_parameters():
    wheel = Path(find_spec("rmm").origin).parent
    real = definitions([wheel / "rmm.py", *(wheel / "pylibrmm").rglob("*.pyi")])
    ours = definitions([Path(stand_in.__file__)])
    public = [name for name in ours if not name.endswith(("_call", "_allocate", "__reduce__"))]
    assert len(public) == 9
    assert {name: real[name][: len(ours[name])] for name in public} == {name: ours[name] for name in public}


def test_the_same_names_and_defaults_are_exported():
    import rmm

    def defaults(function):
        return {name: one.default for name, one in inspect.signature(function).parameters.items()}

    assert defaults(stand_in.reinitialize) == defaults(rmm.reinitialize)
    assert all(hasattr(rmm.mr, name) for name in vars(stand_in.mr))
    assert all(hasattr(rmm.DeviceBuffer, name) for name in ("ptr", "size", "nbytes", "__reduce__"))
