"""--python, with real Apptainer."""

import re

import pytest

from tests.cluster.test_endings import start_again
from tests.lab import image
from tests.lab.hosts import wait_until

pytestmark = [pytest.mark.slurm, pytest.mark.apptainer]
WHERE = "import distributed, sys; print('in', sys.prefix, *distributed.Client().run(lambda: sys.prefix).values())"


@pytest.fixture(scope="module")
def python(lab):
    return image.build(lab.new_directory() / "image")


@pytest.mark.concurrent
def test_the_workers_and_the_command_run_in_the_image(user, python):
    log = user.run(["daskslurm", "submit", "-N2", "--python", python, "--", "python", "-c", WHERE])
    assert "\nin /opt/env /opt/env /opt/env\n" in log and "warning" not in log
    user.assert_nothing_left()
    code = "import daskslurm, sys\nwith daskslurm.Cluster(python=sys.argv[1]) as cluster:\n"
    assert (
        user.python(code + " print(cluster.get_client().submit(lambda: sys.prefix).result())", python) == "/opt/env\n"
    )


@pytest.mark.concurrent
def test_a_warning_and_a_requeue(user, python):
    code = "import daskslurm, os, sys, time\nprint('waiting')\n"
    code += "while 'SLURM_RESTART_COUNT' not in os.environ:\n time.sleep(0.1)\n if daskslurm.ending(): sys.exit(99)"
    flags = ["--python", python, "--max-requeues=1", "--", "python", "-c", code]
    job = user.up("-N2 -t 60 --requeue --open-mode=append", flags).expect("\nwaiting\n")
    user.run(f"scancel --signal=USR1 --batch {job.id}")
    start_again(job)
    assert job.wait(deadline=200).count("\nwaiting\n") == 2


@pytest.mark.long
def test_the_time_limit_is_told_from_a_cancellation(user, python):
    job = user.up("-N2 -t 60", ["--python", python]).ready()
    user.lab.login.root("scontrol", "update", f"job={job.id}", "EndTime=now")  # which only the launcher can ask about
    assert "the time limit was reached" in job.wait(None) and job.record("outcome")["status"] == 124


@pytest.mark.concurrent
def test_a_death_in_the_image_is_reported(user, python):
    job = user.up("-w node[01-02]", ["--python", python]).ready()
    user.kill("node02", *user.pids("node02", r"^/opt/env/bin/python .*daskslurm\.agent"))
    assert re.search(r"failed on node02 .*\n  cause  the agent died", job.wait(70))
    # Slurm kills the rest of a dead task at once, so its spill directory may stay.
    user.assert_nothing_left([user.lab["node01"]])
    wait_until(lambda: not user.pids("node02", "."), "node02's processes to end", deadline=20)


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("no image", "--python could not start daskslurm: .*/gone"),
        ("no apptainer", "--python could not start daskslurm: .*appptainer.*No such file"),
        ("no daskslurm", "--python could not start daskslurm: .*No module named 'daskslurm'"),
        ("another release", "--python has another release of daskslurm"),
        ("clean environment", "--python drops Slurm's variables"),
    ],
)
@pytest.mark.concurrent
def test_a_bad_image_gets_one_report(user, python, fault, cause):
    bad = {
        "no image": lambda: python.replace("/image ", "/gone "),
        "no apptainer": lambda: "appptainer exec x.sif python",
        "no daskslurm": lambda: image.build(user.directory / "image", with_daskslurm=False),
        "another release": lambda: image.build(user.directory / "image", version="0.1.0"),
        "clean environment": lambda: python.replace(" exec ", " exec --cleanenv "),
    }[fault]()
    log = user.up("-N4", ["--python", bad, "--", "true"]).wait(69)
    assert len(re.findall(cause, log)) == 1 and len(log.splitlines()) <= 7, log


@pytest.mark.long
@pytest.mark.parametrize("start", ["--workers-per-node=0", "--scheduler=here"])
def test_further_jobs_run_in_the_image(user, python, start):
    code = "import distributed, sys; print('in', distributed.Client().submit(lambda: sys.prefix).result(60))"
    log = user.run(["daskslurm", "submit", start, "--adapt=0:1", "--python", python, "--", "python", "-c", code])
    assert "\nin /opt/env\n" in log, log
