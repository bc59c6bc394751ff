"""Recognising a function, a value or a graph in another process.

Dask's tokens cannot do this. They change when a line moves, and stay the same when an imported function is edited.
"""

import hashlib
import inspect
import sys
from collections.abc import Iterable
from contextlib import suppress
from types import CodeType, FunctionType, ModuleType
from typing import Any

from dask.base import is_dask_collection
from dask.core import flatten
from distributed import Future

from daskslurm.errors import UsageError
from daskslurm.resume import graphs, sources, states

_PLAIN = {int, float, complex, str, bool, type(None), type(...), range}
_NUMPY_AS_PYTHON = ("int64", "float64", "bool", "bool_", "str_")
_NO_PART_OF_A_CLASS = {"__dict__", "__weakref__", "__doc__", "__module__", "__firstlineno__", "__slotnames__"}
_NO_PART_OF_A_CLASS |= {"_abc_impl", "__dataclass_fields__", "__dataclass_params__", "__annotate_func__"}
_IMMUTABLE = 1 << 8  # This flag marks a class that is written in C.
_OPEN = "<a value that contains itself>"


def hashed(description: str) -> str:
    return hashlib.blake2b(description.encode(errors="backslashreplace"), digest_size=16).hexdigest()


class Describer:
    """Describes values as text that is equal where they are, and collects the user's modules that they use."""

    def __init__(self) -> None:
        self.modules: dict[str, str] = {}  # their digests
        self.unstable: set[str] = set()  # what will be different in another process
        self._known: dict[int, tuple[object, str]] = {}  # Each value is kept, so that its id is not used again.
        self._modules_seen: set[str] = set()
        self._depth = self._instances_open = 0
        self._met_cycle = False

    def parts_of(self, function: object) -> dict[str, str]:
        """Return digests of the function's parts, by the names with which an error refers to them."""
        parts = self._function_parts(function) if isinstance(function, FunctionType) else {"the function": function}
        return {name: hashed(self.describe(value)) for name, value in parts.items()} | self.module_parts()

    def module_parts(self) -> dict[str, str]:
        return {f"module {name}": digest for name, digest in sorted(self.modules.items())}

    def describe(self, value: Any) -> str:
        kind = type(value)
        if kind in _PLAIN:
            return hex(value) if kind is int else repr(value)  # Python limits the length of a decimal number.
        if kind is bytes:
            return f"bytes {hashlib.sha256(value).hexdigest()}"
        if kind is tuple:
            return f"({','.join(map(self.describe, value))})"
        if kind.__module__ == "numpy" and kind.__name__ in _NUMPY_AS_PYTHON:
            return self.describe(value.item())
        if known := self._known.get(id(value)):
            self._met_cycle |= known[1] is _OPEN and not isinstance(value, type | FunctionType)
            return known[1]
        count, self._known[id(value)] = len(self._known), (value, _OPEN)
        self._depth += 1
        try:
            description = hashed(self._describe_object(value))
        except RecursionError:
            raise UsageError("a value is nested too deeply to be recognised again", "pass a flatter one") from None
        self._depth -= 1
        self._known[id(value)] = value, description
        while self._met_cycle and not self._depth and len(self._known) > count:
            self._known.popitem()  # These descriptions hold only for a way in from this value.
        self._met_cycle &= bool(self._depth)
        return description

    def _all(self, values: Iterable[object]) -> list[str]:
        return list(map(self.describe, values))

    def _describe_object(self, value: Any) -> str:
        kind = type(value)
        if states.has_drawn_seed(value):
            self.unstable.add("random numbers with no seed")
        if kind is list:
            return f"list {self._all(value)}"
        if kind in (set, frozenset):
            return f"set {sorted(self._all(value))}"
        if kind is dict:  # A function can depend on the order of the user's own. Libraries fill theirs from sets.
            return f"dict {(sorted if self._instances_open else list)(self._all(value.items()))}"
        if kind is CodeType:
            arguments = inspect.getargs(value)
            return self.describe((*arguments, value.co_exceptiontable, *sources.instructions(value)))
        if isinstance(value, ModuleType):
            return f"module {self._use_module(value.__name__)}"
        if kind is FunctionType:
            return self.describe(tuple(self._function_parts(value).items()))
        if isinstance(value, type):
            return self._describe_class(value)
        self._instances_open += 1
        description = f"{self.describe(kind)} {self.describe(self._state(value))}"
        self._instances_open -= 1
        return description

    def _state(self, value: Any) -> object:
        if isinstance(value, Future):
            if graphs.has_random_name(value.key):
                self.unstable.add("a future with a random key")
        elif not type(value).__module__.startswith("xarray.") and is_dask_collection(value):
            keys = list(flatten(value.__dask_keys__()))
            return getattr(value, "numblocks", None), graphs.digests(dict(value.__dask_graph__()), keys, self.describe)
        return states.state_of(value)

    def _use_module(self, name: str) -> str:
        if name not in self._modules_seen:
            self._modules_seen.add(name)
            sources.add_module(name, self.modules)
        return name

    def _function_parts(self, function: FunctionType) -> dict[str, object]:
        code = function.__code__
        parts: dict[str, object] = {}
        if _is_importable(function):
            parts["the function"] = f"{self._use_module(function.__module__)}:{function.__qualname__}"
            # A decorator of the user's may stand between the name and the code.
            return parts | self._settings([self._use_module(function.__globals__.get("__name__", ""))], code)
        parts["the function"] = code, function.__defaults__, function.__kwdefaults__, vars(function)
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # The variable has no value yet.
                parts[name] = cell.cell_contents
        parts |= {
            name: function.__globals__[name] for name in sources.global_names(code) if name in function.__globals__
        }
        modules = _with_submodules([value.__name__ for value in parts.values() if isinstance(value, ModuleType)], code)
        for name in (*sources.imported_inside(code), *modules):
            self._use_module(name)
        return parts | self._settings(modules, code)

    def _settings(self, modules: list[str], code: CodeType) -> dict[str, object]:
        """Return the numbers and texts that the code reads in the user's modules, since a script may have set them."""
        own = [module for module in modules if module in self.modules and module in sys.modules]
        names = sorted(sources.attribute_names(code) - sources.assigned_globals(code)) if own else []
        values = {f"{module}.{name}": vars(sys.modules[module]).get(name) for module in own for name in names}
        return {name: value for name, value in values.items() if type(value) in _PLAIN and value is not None}

    def _describe_class(self, kind: type) -> str:
        if _is_importable(kind) or kind.__module__ == "builtins" or kind.__flags__ & _IMMUTABLE:
            return f"class {self._use_module(kind.__module__)}:{kind.__qualname__}"
        members = {name: one for name, one in vars(kind).items() if name not in _NO_PART_OF_A_CLASS}
        return f"class {kind.__name__} {self.describe((kind.__bases__, *sorted(members.items())))}"


def _is_importable(value: Any) -> bool:
    """Return whether a worker would import the function or class, and not get it from the pickle."""
    found: Any = sys.modules.get(getattr(value, "__module__", None) or "")
    if not getattr(found, "__spec__", None) or found.__name__ in ("__main__", "__mp_main__"):
        return False
    for name in value.__qualname__.split("."):
        found = getattr(found, name, None)
    return found is value


def _with_submodules(packages: list[str], code: CodeType) -> list[str]:
    """Add the modules that the code may reach as attributes of those packages, as in `package.module.function`."""
    words = sorted(sources.attribute_names(code))
    for package in packages:
        packages += [f"{package}.{word}" for word in words if f"{package}.{word}" in sys.modules]
    return packages
