import ast
import importlib
import re
from collections import defaultdict
from importlib.util import find_spec
from pathlib import Path

import pytest

from daskslurm import compat
from tests.lab.user import PROJECT

LISTED = [*(name for use in compat.Feature for name in use.value), *compat.UNCHECKED]
LAST_WORDS = {re.split(r"[:.#]", name)[-1] for name in LISTED}
# Python documents these for any program to call or change.
DOCUMENTED = {"_exit", "environ", "modules", "path", "path_importer_cache", "stderr", "restype", "returncode", "atexit"}
DOCUMENTED |= {"check_hostname", "verify_mode", "maxlevel", "maxstring", "commenters", "whitespace_split"}
DOCUMENTED |= {"maxother", "maxtuple", "body", "code"}
OURS = {"tunnels", "__doc__", "__signature__"}  # The client assigns these on objects of our own.


def needs(name):
    return [pytest.mark.rapids] if re.match(r"dask_cuda|distributed_ucxx|ucxx", name) else []


@pytest.mark.parametrize("name", [pytest.param(name, marks=needs(name)) for name in LISTED])
def test_each_is_still_there(name):
    assert compat.exists(name)


@pytest.mark.parametrize("name", ["no_such_module:x", "os:_gone", "os.path:join#_gone", "os:PathLike._gone"])
def test_one_that_is_gone_is_noticed(name):
    assert not compat.exists(name)


def is_private(name):
    return re.fullmatch(r"_[a-zA-Z]\w*[^_]", name)


def attribute(node):
    """Return the name in `a.b`, `a.b[key]`, `getattr(a, "b")`, `setattr(a, "b", c)` or `vars(a)["b"]`."""
    match node:
        case ast.Attribute(_, name) | ast.Subscript(ast.Call(ast.Name("vars")), ast.Constant(name)):
            return name
        case ast.Call(ast.Name("getattr" | "setattr" | "hasattr"), [_, ast.Constant(name), *_]):
            return name
        case ast.Subscript(container):
            return attribute(container)
    return ""


def is_assigned(node):
    is_setattr = isinstance(node, ast.Call) and ast.unparse(node.func) == "setattr"
    return is_setattr or isinstance(getattr(node, "ctx", None), ast.Store | ast.Del)


def members(definition):
    """Return the names that a class statement defines, and those that its methods assign on `self`."""
    found = {one.name for one in definition.body if hasattr(one, "name")}
    fields = [one for one in definition.body if isinstance(one, ast.Assign | ast.AnnAssign)]
    found |= {node.id for one in fields for node in ast.walk(one) if isinstance(node, ast.Name) and is_assigned(node)}
    stores = [node for node in ast.walk(definition) if isinstance(node, ast.Attribute) and is_assigned(node)]
    return found | {node.attr for node in stores if ast.unparse(node.value) == "self"}


def inherited(cls):
    """Return the names that a class gets from its bases in other packages."""
    bases = [vars(base) for base in cls.__mro__[1:] if not base.__module__.startswith("daskslurm")]
    codes = [base["__init__"].__code__ for base in bases if hasattr(base.get("__init__"), "__code__")]
    return {name for names in (*bases, *(code.co_names for code in codes)) for name in names}


def classes(tree):
    return [node for node in ast.walk(tree) if isinstance(node, ast.ClassDef)]


def own_names(tree):
    return set().union(*map(members, classes(tree)))


def foreign_names(tree, namespace, ours):
    """Yield what a module uses privately or replaces in other packages. `ours` holds our own classes' members."""
    for node in ast.walk(tree):
        name = attribute(node)
        if name and name not in ours and (is_private(name) or is_assigned(node)):
            yield name
        if isinstance(node, ast.Import | ast.ImportFrom):
            for path in (f"{getattr(node, 'module', '')}.{alias.name}" for alias in node.names):
                if any(map(is_private, path.split("."))):
                    yield path.rpartition(".")[2]
    for definition in classes(tree):
        if cls := namespace.get(definition.name):
            theirs = members(definition) & inherited(cls)
            yield from (name for name in theirs if is_private(name) or name not in vars(cls))


def test_each_private_name_and_each_replacement_is_listed():
    trees = {path.relative_to(PROJECT): ast.parse(path.read_text()) for path in (PROJECT / "daskslurm").rglob("*.py")}
    public = defaultdict(set)  # by folder
    for path, tree in trees.items():
        public[path.parts[1]] |= {name for name in own_names(tree) if not is_private(name)}
    public["scheduler"] |= own_names(trees[Path("daskslurm/rundir/journal.py")])  # It fills in those records.
    unlisted = set()
    for path, tree in trees.items():
        namespace = {}
        can_import = path.stem != "ucx" or find_spec("distributed_ucxx")
        if can_import and any(definition.bases for definition in classes(tree)):
            namespace = vars(importlib.import_module(".".join(path.with_suffix("").parts)))
        ours = own_names(tree) | public[path.parts[1]]
        ours |= own_names(trees[Path("daskslurm/client/cluster.py")]) if path.stem == "slurmcluster" else set()
        names = set(foreign_names(tree, namespace, ours))
        unlisted |= {f"{path}: {name}" for name in names - LAST_WORDS - DOCUMENTED - OURS}
    assert not unlisted, "list these in daskslurm/compat.py:\n" + "\n".join(sorted(unlisted))


@pytest.mark.parametrize(
    ("code", "name"),
    [
        ("def f(client): return client._secret", "_secret"),
        ("def f(client): return getattr(client, '_secret', None)", "_secret"),
        ("from threading import _shutdown", "_shutdown"),
        ("from concurrent.futures._base import Error", "Error"),
        ("def f(worker): worker.stream.interval = 0", "interval"),
        ("def f(registry): registry.backends['ucx'] = None", "backends"),
        ("def f(module): setattr(module, 'query', None)", "query"),
        ("def f(loader): vars(loader)['get_code'] = None", "get_code"),
        ("from queue import Queue\nclass Ours(Queue):\n def _put(self): pass\n def put(self): pass", "_put"),
        ("from queue import Queue\nclass Ours(Queue):\n def f(self): self.mutex = self._own = None", "mutex"),
    ],
)
def test_the_scan_finds_each_kind(code, name):
    tree, namespace = ast.parse(code), {}
    exec(code, namespace)
    assert set(foreign_names(tree, namespace, own_names(tree))) == {name}
