"""Which edits of a script count as a change. Each version runs in a new process, with its own hash seed."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest

from daskslurm.resume.identity import Describer

FILES = {
    "model.py": "import lib.physics\n\ndef step(x):\n    return lib.physics.G * x\n",
    "lib/__init__.py": "",
    "lib/physics.py": "G = 9.8\n",
    "late.py": "K = 11\n",
    "job.py": """
import dataclasses, enum, functools, json, logging, pathlib, re
import dask, dask.array as da, numpy as np, xarray as xr
import model
from random import gauss
from sys import stderr
from daskslurm.resume.identity import Describer

RATE, UNUSED, NAMES = 0.5, 1, {"a", "b", "c"}
TABLE, log, pattern = np.arange(12.0), logging.getLogger("job"), re.compile("a+")

class Kind(enum.Enum):
    FAST = 21

@dataclasses.dataclass
class Options:
    size: int = 31
    @property
    def double(self):
        return self.size * 2

@functools.lru_cache
def helper(x):
    return x + 41 if x else helper(1)

def make(offset):
    def simulate(x, scale=51):
        import late
        log.debug(gauss, stderr, pattern, Kind.FAST, NAMES, x in {"p", "q", "r"})
        return model.step(x) * RATE + helper(x) + offset + Options().double + TABLE[0] + late.K + model.SET_BY_SCRIPT
    return simulate

function = make(61)
noise = da.random.default_rng(71).random((4, 4), chunks=2)
loaded = da.from_delayed(dask.delayed(np.full)((4, 4), 81), (4, 4), int).rechunk(2)
fused = da.from_delayed((noise + 91).to_delayed()[0, 0], (2, 2), float)
opened = xr.open_dataset("../input.nc", chunks=2).t.data + xr.open_zarr("../input.zarr").map_blocks(lambda d: d).t.data
model.SET_BY_SCRIPT = 101
array = (noise.map_blocks(function, dtype=float) + loaded + opened)[:2, :2] + fused
print(json.dumps([Describer().parts_of(function), (one := Describer()).describe(array), one.modules, [*one.unstable]]))
""",
}
NO_CHANGE = [
    ("job.py", "UNUSED, NAMES = 0.5, 1", "UNUSED, NAMES = 0.5, 2"),
    ("job.py", "def make(offset):", "\n\n# A comment moves the lines.\ndef other(): pass\ndef make(offset):"),
    ("job.py", "        import late\n", '        """A docstring."""\n\n        import late\n'),
    ("model.py", "def step(x):\n", '# A comment.\n\ndef step(x):\n    """A docstring."""\n'),
]
CHANGES = [
    ("job.py", "* RATE +", "* RATE -", "the function"),
    ("job.py", "0.5", "0.6", "RATE"),
    ("job.py", "12.0", "13.0", "TABLE"),
    ("job.py", "21", "22", "Kind"),
    ("job.py", "size * 2", "size * 3", "Options"),
    ("job.py", "41", "42", "helper"),
    ("job.py", "51", "52", "the function"),
    ("job.py", "61", "62", "offset"),
    ("lib/physics.py", "9.8", "9.81", "module lib.physics"),
    ("job.py", "101", "102", "model.SET_BY_SCRIPT"),
    ("late.py", "11", "12", "module late"),
    ("job.py", "71", "72", None),
    ("job.py", "81", "82", None),
    ("job.py", "91", "92", None),
]


@pytest.fixture(scope="module")
def versions(tmp_path_factory):
    import xarray as xr

    root = tmp_path_factory.mktemp("versions")
    xr.Dataset({"t": (("x", "y"), np.ones((4, 4)))}).to_netcdf(root / "input.nc")
    xr.open_dataset(root / "input.nc").assign_coords(x=range(4), y=range(4), z=1).to_zarr(root / "input.zarr")

    def run(numbered):
        number, (edited, old, new, *_) = numbered
        (directory := root / str(number) / "lib").mkdir(parents=True)
        assert old in FILES[edited]
        for name, source in FILES.items():
            (directory.parent / name).write_text(source.replace(old, new) if name == edited else source)
        return json.loads(subprocess.check_output([sys.executable, "job.py"], cwd=directory.parent, timeout=120))

    edits = [("job.py", "", ""), *NO_CHANGE, *CHANGES]
    with ThreadPoolExecutor(2) as pool:
        return dict(zip(edits, pool.map(run, enumerate(edits)), strict=True))


@pytest.mark.parametrize("edit", NO_CHANGE, ids=str)
def test_an_edit_that_is_no_change(versions, edit):
    assert versions[edit] == versions["job.py", "", ""] and versions[edit][3] == []


@pytest.mark.parametrize("edit", CHANGES, ids=str)
def test_a_change_is_seen_and_named(versions, edit):
    (parts, *graph), (first_parts, *first_graph) = versions[edit], versions["job.py", "", ""]
    assert [name for name in parts if parts[name] != first_parts[name]] == [edit[3]] * bool(edit[3])
    assert graph != first_graph


def test_items_are_known_by_their_values():
    table = np.arange(6).reshape(2, 3)
    same = [(1, np.int64(1)), ({1, 2}, {2, 1}), (table, np.asfortranarray(table))]
    same.append((pd.DataFrame(table), pd.DataFrame(table.copy())))
    assert [Describer().describe(one) for one, _ in same] == [Describer().describe(other) for _, other in same]
    different = [1, 1.0, True, "1", b"1", (1,), [1], {1}, ("1,2",), ("1", "2"), table, table.T, table + 1, table * 1.0]
    different += [np.ma.masked_equal(table, 1), np.ma.masked_equal(table, 2), np.float32(1), 10**5000, None]
    different += [{"a": 1, "b": 2}, {"b": 2, "a": 1}, {"a": 1}.values(), {"a": 2}.values(), memoryview(b"1")]
    different += [pd.Series(["a-b", "c"], dtype=object), pd.Series(["a", "b-c"], dtype=object)]
    different += [lambda x: np.clip(x, min=5), lambda x: np.clip(x, max=5), lambda *a: a, lambda **a: a]
    parents = [{"number": number} for number in (1, 2)]
    different += [*parents, *(parent.setdefault("child", [parent]) for parent in parents)]
    assert len(set(map(Describer().describe, different))) == len(different)


@pytest.mark.parametrize(
    ("value", "is_unstable"),
    [
        ("np.random.default_rng()", True),
        ("np.random.default_rng(1)", False),
        ("da.random.default_rng().random(4)", True),
        ("da.random.random(4)", True),
        ("(da.random.seed(1), da.random.random(4))", False),
    ],
)
def test_what_will_not_be_recognised_again(monkeypatch, value, is_unstable):
    import dask.array as da

    monkeypatch.setattr(da.random, "_cached_states", {})
    (describer := Describer()).describe(eval(value, {"np": np, "da": da}))
    assert bool(describer.unstable) == is_unstable
