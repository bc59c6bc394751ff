"""What the scripts that scale a cluster share."""

import json
import os
import subprocess
import time


def run(*argv):
    return subprocess.run(argv, capture_output=True, text=True, check=True, timeout=60).stdout


def status(cluster):
    return json.loads(run("daskslurm", "status", "--json", cluster.job_id))


def jobs(cluster, state="running"):
    return [job["job"] for job in status(cluster)["jobs"] if job["state"] == state]


def slurm_state(job):
    return run("squeue", "--noheader", "--states=all", "--format=%T", f"--jobs={job}").strip()


def until(condition, deadline=90):
    give_up = time.monotonic() + deadline
    while not (value := condition()):
        assert time.monotonic() < give_up, "it has not come about"
        time.sleep(0.2)
    return value


def workers(client, job):
    known = client.scheduler_info(n_workers=-1)["workers"]
    return [address for address, worker in known.items() if worker.get("slurm_job") == job]


def noted(number, seconds=0.0):
    """Leaves a line in `ran` each time that it finishes."""
    time.sleep(seconds)
    with open("ran", "a") as file:
        file.write(f"{number}\n")
    return number


def held_until(path):
    """Leaves the id of its job in PATH.began."""
    with open(f"{path}.began", "a") as file:
        file.write(f"{os.environ['SLURM_JOB_ID']}\n")
    until(lambda: os.path.exists(path), 300)
    return os.environ["SLURM_JOB_ID"]


def lines(path):
    if not os.path.exists(path):
        return []
    with open(path) as file:
        return file.read().split()
