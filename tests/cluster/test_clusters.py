"""At a site with two Slurm clusters."""

import json
import re

import pytest

from tests.lab import clusters
from tests.lab.hosts import wait_until

pytestmark = [pytest.mark.slurm, pytest.mark.slurmdbd, pytest.mark.long]
WHERE = "-- printenv SLURM_CLUSTER_NAME"


@pytest.fixture(scope="module", autouse=True)
def two_clusters(lab):
    with clusters.second_cluster(lab):
        yield


@pytest.fixture(autouse=True)
def nothing_is_left_there(user):
    yield
    try:
        wait_until(lambda: "owner" not in user.run("squeue -Mother -h"), "the other cluster's jobs to end", 20)
    finally:
        user.run("scancel -Mother --user=owner")


def level_the_ids(user):
    def use_one(cluster):
        job = user.run(f"sbatch --parsable -M {cluster} --hold --wrap true").strip().partition(";")[0]
        user.run(f"scancel -M {cluster} {job}")
        return int(job)

    last = {name: use_one(name) for name in ("lab", "other")}
    while last["lab"] != last["other"]:
        behind = min(last, key=last.get)
        last[behind] = use_one(behind)


def test_the_verbs_follow_a_job_and_leave_its_namesake_alone(user):
    level_the_ids(user)
    said = user.run("daskslurm submit -M other -N2")
    job = re.search(r"submitted job (\d+) to cluster other", said)[1]
    assert user.run("sbatch --parsable --hold --wrap true").strip() == job
    status = json.loads(user.run(f"daskslurm status --json {job}"))
    assert (status["state"], status["cluster"], status["workers"]) == ("running", "other", 2)
    assert f"{job};other" in user.run("daskslurm status")
    assert user.run(f"daskslurm exec {job} {WHERE}") == "node[03-04]: other\n"
    assert user.python("import daskslurm; print(daskslurm.connect().submit(abs, -77).result())") == "77\n"
    user.run(f"daskslurm down {job}")
    assert "Start worker" in user.run(f"daskslurm logs {job};other")
    assert user.run("squeue -ho %i").strip() == job


def test_an_id_that_both_clusters_have_must_be_told_apart(user):
    level_the_ids(user)
    here, there = (
        user.run(f"daskslurm submit --detach -M {name} --sbatch-arg=--hold").strip() for name in ("lab", "other")
    )
    assert there == f"{here};other"
    assert "on 2 Slurm clusters; name one" in user.run(f"daskslurm down {here}", status=2)
    user.write("bin/squeue", '#!/bin/sh\n[ "$1" != --clusters=other ] && exec /usr/bin/squeue "$@"\n', 0o755)
    assert "name one" in user.run(["sh", "-c", f"PATH=$PWD/bin:$PATH daskslurm down {here}"], status=2)
    assert "is cancelled" in user.run(f"daskslurm down {there}")
    assert user.run("squeue -ho %i").strip() == here


@pytest.mark.parametrize("variable", ["SBATCH_CLUSTERS=other", "SLURM_CLUSTERS=other,lab"])
def test_a_sites_variable_chooses_the_cluster(user, variable):
    user.run("sbatch -N4 --exclusive --wrap 'sleep 600'")  # so that the other cluster starts it sooner
    assert "\nother\n" in user.run(f"env {variable} daskslurm submit {WHERE}")
    assert "ended" in user.run(f"env {variable} daskslurm status")


def test_from_python(user):
    code = "import daskslurm, os\nwith daskslurm.Cluster(clusters='other') as cluster:\n"
    assert (
        user.python(code + " print(cluster.get_client().submit(os.getenv, 'SLURM_CLUSTER_NAME').result())") == "other\n"
    )


def test_up_under_salloc(user):
    assert "\nother\n" in user.run(f"salloc -M other -N2 daskslurm up {WHERE}")


def test_a_job_whose_id_sbatch_does_not_give_is_found_there(user):
    user.write("bin/sbatch", '#!/bin/sh\nexec /usr/bin/sbatch "$@" >/dev/null\n', 0o755)
    assert "\nother\n" in user.run(["sh", "-c", f"PATH=$PWD/bin:$PATH daskslurm submit -M other {WHERE}"])


def groups_of(user):
    return {group["group"]: group for group in json.loads(user.run("daskslurm status --json"))[0]["groups"]}


def test_a_group_on_the_other_cluster(user):
    user.env["DASK_CONFIG"] = str(user.write("far.yaml", "daskslurm: {presets: {far: {clusters: other}}}"))
    job = user.up("-N1", "--adapt far=1:1").expect("has joined group far")
    assert re.fullmatch(r"node01: node01\nnode03@\d+: node03\n", user.run("daskslurm exec -- hostname"))
    user.run("daskslurm down")
    job.wait()


@pytest.mark.parametrize(
    ("limit", "reason"),
    [("MaxSubmitJobsPerUser", "QOSMaxSubmitJobPerUserLimit"), ("MaxJobsPerUser", "QOSMaxJobsPerUser")],
)
def test_a_qos_limit_holds_a_group_back_and_does_not_pause_it(lab, user, limit, reason):
    def set_limit(value):
        lab.login.root("sacctmgr", "-i", "modify", "qos", "normal", "set", f"{limit}={value}", check=False)

    set_limit(2)
    try:
        job = user.up("-N1", "--adapt 3:3").expect("has joined")
        wait_until(lambda: reason in (groups_of(user)["default"]["note"] or ""), lambda: job.log, pause=0.5)
    finally:
        set_limit(-1)
    wait_until(lambda: groups_of(user)["default"]["nodes"] == 3, lambda: job.log, pause=0.5)
    user.run("daskslurm down")
    assert "paused" not in job.wait()
