"""A client gets the answer of the modules that it has, or a refusal that names the one that is out of date."""

import gc
import sys

import pytest

import daskslurm
from tests.lab.hosts import wait_until
from tests.local.program import run

JOB = """
import distributed, helper, sys
print(distributed.Client().submit(getattr(helper, sys.argv[1])).result())
"""


@pytest.fixture
def cluster(home, tmp_path, monkeypatch):
    (tmp_path / "two").mkdir()
    monkeypatch.chdir(tmp_path / "two")
    monkeypatch.syspath_prepend(tmp_path / "two")
    with daskslurm.Cluster(local=True, device="cpu", workers_per_node=1) as cluster:
        yield cluster
    for name in ("helper", "constants"):
        sys.modules.pop(name, None)


def test_run_gives_todays_answer_or_a_refusal(cluster, tmp_path):
    def answer(value, function="answer", directory="one", status=0):
        """The value is in a module that only the helper imports."""
        (place := tmp_path / directory).mkdir(exist_ok=True)
        (place / "job.py").write_text(JOB)
        (place / "helper.py").write_text(f"import constants\ndef {function}(): return constants.VALUE")
        (place / "constants.py").write_text(f"VALUE = {value}")
        done = run("run", "--", sys.executable, "-B", place / "job.py", function, status=status)
        return done.stderr.splitlines()[-1] if status else int(done.stdout)

    client = cluster.get_client()  # It has computed nothing, so a restart takes nothing from it.
    assert answer(1) == 1
    workers = client.nthreads()
    assert answer(1) == 1 and client.nthreads() == workers
    assert answer(22) == 22 and answer(333, "new_function") == 333
    assert answer(4444, directory="two") == 4444

    client.publish_dataset(kept=client.scatter(42))
    refusal = answer(55555, directory="two", status=1)
    assert "imported constants before your last edit" in refusal and "published data" in refusal
    with daskslurm.connect() as notebook:
        function = __import__("helper").answer
        assert notebook.submit(abs, notebook.get_dataset("kept")).result() == 42
        for call in (lambda: notebook.submit(function, pure=False).result(), lambda: notebook.run(function)):
            with pytest.raises(RuntimeError, match="imported constants"):
                call()
        notebook.unpublish_dataset("kept")
        gc.collect()
        wait_until(lambda: not any(notebook.has_what().values()), "the data to be released")
        assert notebook.submit(function, pure=False).result() == 55555
        assert "each have their own constants, helper" in answer(666666, status=1)
        assert "another client uses it" in answer(7777777, directory="two", status=1)
        assert notebook.submit(function, pure=False).result() == 55555

    (tmp_path / "two/constants").mkdir()
    (tmp_path / "two/constants.py").rename(tmp_path / "two/constants/__init__.py")
    assert run("run", "--", sys.executable, "-B", "job.py", "answer").stdout == "7777777\n"
