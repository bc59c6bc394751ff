"""The command's first imports overlap the cluster's start, and its script cannot tell."""

import asyncio
import json
import os
import signal
import sys

import psutil
import pytest

from daskslurm.head import script
from daskslurm.head.command import Command
from daskslurm.imports.early import VARIABLE
from daskslurm.rundir.paths import ENDING_VARIABLE
from tests.lab.hosts import wait_until
from tests.lab.user import found
from tests.local.program import SMALL, run

WAS_EARLY = f"{VARIABLE!r} in open('/proc/self/environ').read()"
REPORT = f"""
seen = [sys.argv, sys.orig_argv, sys.path, __file__, __name__, sorted(globals()), dict(os.environ)]
seen += [len(traceback.extract_stack()), getattr(numpy, "MINE", None)]
json.dump({{"early": {WAS_EARLY}, "seen": seen}}, open("seen.json", "w"))
"""
FIRST = "import json, os, sys, traceback\nimport numpy\n"
OPTIONAL = "\ntry: import optional\nexcept ImportError: pass"  # as a library would


def children():
    return {one.pid for one in psutil.Process().children() if one.status() != "zombie"}


def seen_by(directory, argv, is_early, changed={}):  # noqa: B006
    async def main():
        command, environ = Command(lambda group: None), dict(os.environ)
        if is_early:
            await command.start_early(
                argv, environ | {ENDING_VARIABLE: ""}, script.scan(argv, ".").first_imports + OPTIONAL
            )
            await asyncio.sleep(1)
            assert not (directory / "seen.json").exists()
        assert await command.run(argv, environ | {ENDING_VARIABLE: "flag"} | changed) == 0

    asyncio.run(asyncio.wait_for(main(), 60))
    seen = json.loads((directory / "seen.json").read_text())
    (directory / "seen.json").unlink()
    return seen


@pytest.mark.parametrize(
    ("options", "beside", "changed", "is_early"),
    [
        ([], "other.py", {}, True),
        (["-u"], "other.py", {}, True),
        (["-O"], "other.py", {}, False),
        ([], "numpy.log", {}, True),
        ([], "numpy.py", {}, False),
        ([], "optional.py", {}, False),
        ([], "other.py", {"OMP_NUM_THREADS": "3"}, False),
    ],
)
def test_the_script_sees_what_it_would_have(tmp_path, monkeypatch, options, beside, changed, is_early):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "job.py").write_text(FIRST + REPORT)
    (tmp_path / beside).write_text("MINE = 1")
    argv = [sys.executable, *options, "job.py", "an argument"]
    usual = seen_by(tmp_path, argv, False, changed)
    assert seen_by(tmp_path, argv, True, changed) == usual | {"early": is_early}


def test_a_failed_import_is_reported_once_by_the_script(tmp_path, capfd):
    (job := tmp_path / "job.py").write_text("from numpy import nothing")

    async def main():
        command, environ = Command(lambda group: None), {**os.environ, ENDING_VARIABLE: ""}
        await command.start_early([sys.executable, str(job)], environ, job.read_text())
        return await command.run([sys.executable, str(job)], environ)

    assert asyncio.run(main()) == 1
    errors = capfd.readouterr().err
    assert (
        errors.count("Traceback") == 1
        and f'File "{job}", line 1' in errors
        and "early" not in errors.replace(str(job), "")
    )


@pytest.mark.parametrize("is_interrupted", [False, True])
def test_a_start_that_fails_runs_nothing_and_leaves_no_process(tmp_path, is_interrupted):
    (job := tmp_path / "job.py").write_text(f"import os\nos.mkdir({str(tmp_path / 'ran')!r})")
    before = children()

    async def main():
        command = Command(lambda group: None)
        await command.start_early([sys.executable, str(job)], dict(os.environ), "import os")
        (pid,) = children() - before
        if is_interrupted:
            await asyncio.sleep(1)
            os.kill(pid, signal.SIGINT)
            await asyncio.sleep(1)
        await command.stop()

    asyncio.run(main())
    wait_until(lambda: children() <= before, "the command to end")
    assert not (tmp_path / "ran").exists()


@pytest.mark.usefixtures("home")
def test_the_script_begins_once_the_cluster_is_ready(tmp_path):
    (slow := tmp_path / "slow.py").write_text("import time\ndef dask_setup(worker): time.sleep(3)")
    (job := tmp_path / "job.py").write_text(
        "import json\nfrom distributed import Client\n"
        f"print('FOUND', json.dumps([{WAS_EARLY}, len(Client().nthreads())]))"
    )
    done = run("up", *SMALL, f"--preload={slow}", "--", sys.executable, job)
    assert found(done.stdout) == [True, 1]
