import ast
import re

import pytest

from daskslurm.runtime import private_names
from daskslurm.runtime.private_names import Use
from tests.lab.user import PROJECT


def needs(use):
    return [pytest.mark.rapids] if re.match(r"dask_cuda|distributed_ucxx|ucxx", use.value[0]) else []


@pytest.mark.parametrize("use", [pytest.param(use, marks=needs(use), id=use.name) for use in Use])
def test_each_is_still_there(use):
    assert not private_names.missing(use)


@pytest.mark.parametrize("name", ["no_such_module:x", "os:_gone", "os.path:join#_gone", "os:PathLike._gone"])
def test_one_that_is_gone_is_noticed(name):
    assert not private_names.exists(name)


def test_each_private_attribute_that_we_use_and_do_not_define_is_listed():
    listed = set(re.findall(r"\w+", " ".join(name for use in Use for name in use.value))) | {"_exit"}  # os._exit
    unlisted = []
    for path in (PROJECT / "daskslurm").rglob("*.py"):
        nodes = list(ast.walk(ast.parse(path.read_text())))
        attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
        ours = {node.name for node in nodes if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)}
        ours |= {node.attr for node in attributes if isinstance(node.ctx, ast.Store)}
        known = ours | listed
        for node in attributes:
            own = ast.unparse(node.value) in ("self", "super()", "cluster") and node.attr in known
            if re.match(r"_[a-z]", node.attr) and not own and node.attr not in listed:
                unlisted.append(f"{path.name}: {node.attr}")
    assert not unlisted
