"""Users upgrade while jobs run. These jobs are the first release's own, taken from the repository's history."""

import json
import subprocess
import tomllib

import pytest

from tests.lab.user import PROJECT, Job

pytestmark = pytest.mark.slurm
RELEASE = "77e3141"


@pytest.fixture(scope="module")
def earlier(lab):
    """The variables with which Python finds it ahead of ours."""
    argv = ["git", "-C", PROJECT, "archive", RELEASE, "daskslurm", "pyproject.toml"]
    archive = subprocess.run(argv, capture_output=True, timeout=60)
    if archive.returncode:
        pytest.skip(f"needs a clone that holds commit {RELEASE}")
    directory = lab.directory / "earlier"
    directory.mkdir()
    subprocess.run(["tar", "-x", "-C", directory], input=archive.stdout, check=True, timeout=60)
    # Dask finds the comms through the package's metadata.
    project = tomllib.loads((directory / "pyproject.toml").read_text())["project"]
    ((group, backends),) = project["entry-points"].items()
    (metadata := directory / f"daskslurm-{project['version']}.dist-info").mkdir()
    (metadata / "METADATA").write_text(f"Name: daskslurm\nVersion: {project['version']}\n")
    (metadata / "entry_points.txt").write_text("\n".join([f"[{group}]", *map(" = ".join, backends.items())]))
    return {"PYTHONPATH": str(directory)}


def test_its_live_cluster_and_its_ended_job(user, earlier):
    job = Job(user, user.run("daskslurm submit -N2 --detach", env=earlier).strip()).ready()
    assert user.pids("node02", "daskslurm.supervise.task_main")
    live = json.loads(user.run(f"daskslurm status --json {job.id}"))
    assert (live["state"], live["workers"], live["restarts"]) == ("running", 2, 0) and live["memory_used"]
    assert user.python("import daskslurm; print(daskslurm.connect().submit(sum, [1, 2]).result())").endswith("3\n")
    assert "2 workers on 2 nodes" in user.python(f"import daskslurm; print(daskslurm.Cluster.from_name({job.id}))")
    assert "Start worker at" in user.run("daskslurm logs --node node02")
    assert "runs an earlier release" in user.run("daskslurm scale --nodes 3", status=2)
    assert "has stopped" in user.run("daskslurm down") and "(exit 0)" in job.wait()
    ended = json.loads(user.run(f"daskslurm status --json {job.id}"))
    assert (ended["state"], ended["exit_status"]) == ("ended", 0) and "stopping" in user.run("daskslurm logs")
    assert "peak worker memory" in user.run(f"daskslurm status {job.id}")
    report = user.run(f"daskslurm report {job.id} --html page.html")
    assert "no journal" in report and "peak worker memory" in report
    assert "stopped by `daskslurm down`" in user.python(f"import daskslurm; daskslurm.connect({job.id})", status=1)


def test_it_can_control_our_cluster(user, earlier):
    job = user.up("-N1").ready()
    assert json.loads(user.run(f"daskslurm status --json {job.id}", env=earlier))["memory_used"]
    assert "has stopped" in user.run("daskslurm down", env=earlier) and "(exit 0)" in job.wait()


@pytest.mark.parametrize(
    ("rank", "cause"), [(1, "runs another release of daskslurm"), (0, "here, but 0.1.0 on node01")]
)
def test_two_releases_in_one_job_are_told_so(user, earlier, rank, cause):
    script = f"[ $SLURM_NODEID = {rank} ] && export PYTHONPATH={earlier['PYTHONPATH']}; exec daskslurm up -- true"
    output = user.run(["srun", "-N2", "sh", "-c", script], status=69)
    assert "failed on node02" in output and cause in output
