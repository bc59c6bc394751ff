"""The translation of dask-jobqueue's arguments. tests/cluster compares the two classes on Slurm."""

import inspect
import subprocess
import sys

import dask
import pytest
from distributed.security import Security

from daskslurm import SLURMCluster
from daskslurm.client import jobqueue_arguments, jobqueue_config
from daskslurm.errors import Mistakes
from daskslurm.slurm import batch, script

pytestmark = pytest.mark.usefixtures("home")


def translate(**arguments):
    return jobqueue_arguments.translate({"cores": 4, "memory": "8GiB"} | arguments, Mistakes())


def test_every_argument_and_default_of_dask_jobqueue_is_known():
    from dask_jobqueue import core, slurm

    classes = (core.JobQueueCluster, core.Job, slurm.SLURMJob)
    parameters = [one for each in classes for one in inspect.signature(each).parameters.values()]
    theirs = {one.name for one in parameters if one.kind is not one.VAR_KEYWORD} - {"scheduler"}
    assert theirs == inspect.signature(SLURMCluster).parameters.keys() | jobqueue_arguments._REFUSED.keys()
    defaults = {name: value for name, value in jobqueue_config._section("slurm").items() if value}
    assert defaults == {name: value for name, value in jobqueue_config.CONFIGURABLE.items() if value}


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ({}, {"workers_per_node": 4, "threads_per_worker": 1, "memory_limit": 2**31, "idle_timeout": None}),
        ({"cores": 6.0, "memory": 2**29}, {"workers_per_node": 3, "threads_per_worker": 2, "mem": "512M"}),
        ({"project": "old", "env_extra": ["a"], "job_script_prologue": []}, {"account": "old", "setup": ("a",)}),
        ({"project": "old", "account": "new", "walltime": 30}, {"account": "new", "time": "30"}),
        ({"header_skip": ["--mem", "-n "]}, {"mem": None, "ntasks": None, "cpus_per_task": "4"}),
        ({"job_script_prologue": ["#SBATCH -q a", "true", "#SBATCH -q b"]}, {"sbatch_arg": ("-qa",)}),
        ({"extra": ["--nthreads 8", "--memory-limit", 0]}, {"threads_per_worker": 8, "memory_limit": 0}),
        ({"worker_extra_args": ["--nworkers=2", "--name", "w"]}, {"workers_per_node": 2, "worker_name": "w"}),
        ({"python": "srun python", "death_timeout": "20m"}, {"python": "python", "start_timeout": 1200}),
        ({"python": sys.executable, "protocol": "tcp://"}, {"python": None, "mode": "tcp", "security": "auth"}),
        ({"queue": "'gpu' --gres=gpu:1", "job_cpu": 2.0}, {"partition": "gpu", "sbatch_arg": ("--gres=gpu:1",)}),
        (
            {"job_extra": ["-t 48:00:00"], "extra": ["--lifetime 1h --memory-limit 0.9"]},
            {"worker_option": {"lifetime": "1h", "nthreads": 1, "memory_limit": 0.9}},
        ),
        ({"security": True}, {"security": "tls"}),
        ({"security": False}, {"security": "auth"}),
        ({"scheduler_options": {"host": "127.0.0.1:7"}}, {"interface": "127.0.0.1", "scheduler_option": {"port": 7}}),
        ({"scheduler_options": {"idle_timeout": "1m"}, "interface": "ib0"}, {"idle_timeout": 60, "interface": "ib0"}),
        (
            {
                "worker_command": "dask_cuda.cli",
                "protocol": "ucx",
                "worker_extra_args": ["--rmm-pool-size 1GB --enable-infiniband"],
            },
            {"device": "gpu", "workers_per_node": None, "rmm_pool_size": 10**9, "mode": "ib"},
        ),
    ],
)
def test_arguments_become_settings(arguments, expected):
    settings = translate(**arguments).settings
    assert {name: getattr(settings, name) for name in expected} == expected


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (['--resources "GPU=1 A=2"'], {"resources": {"GPU": 1, "A": 2}}),
        (["--resources", "GPU=1,A=2"], {"resources": {"GPU": 1, "A": 2}}),
        (["--preload", "a", "--preload=b.py", "--no-dashboard"], {"preload": ["a", "b.py"], "dashboard": False}),
        (["--lifetime", "25m", "--lifetime-stagger", "4m"], {}),
        (["--lifetime", "5m"], {"lifetime": "5m"}),
        (["--lifetime", "25m", "--lifetime-restart"], {"lifetime": "25m", "lifetime_restart": True}),
        (["--worker-port 3000:3100 --nanny-port 4000"], {"worker_port": "3000:3100", "port": 4000}),
    ],
)
def test_worker_flags_become_keywords(flags, expected):
    found = translate(worker_extra_args=flags).settings.worker_option
    assert found == expected | {"nthreads": 1, "memory_limit": 2**31}


def test_one_error_names_all_that_has_no_meaning_here():
    arguments = {
        "cores": 2,
        "host": "login",
        "job_cls": object,
        "wall_time": "1:00",
        "worker_command": "my.worker",
        "worker_extra_args": ["--pid-file x", "--resources", "N=$N", "--preload $UNSET/a.py"],
        "local_directory": "/tmp/$(whoami)",
        "job_extra_directives": ["-N 2", "--array=1-4"],
        "python": "srun -n 4 python",
        "protocol": "ws",
        "scheduler_options": {"prot": 1},
        "walltime": "soon",
        "shebang": "bash",
        "config_name": "absent",
    }
    with pytest.raises(ValueError) as raised:
        SLURMCluster(-1, **arguments)
    lines = str(raised.value).splitlines()[1:]
    named = "n_workers memory host job_cls wall_time my.worker --pid-file --resources -N2 --array srun 'ws' 'prot' soon"
    assert [
        name
        for name in [*named.split(), "shebang", "absent", "--preload ", "local_dir"]
        if not any(name in line for line in lines)
    ] == []
    assert len(lines) == 18 and all("; " in line for line in lines)


def test_a_config_file_is_read_as_it_was_written_and_our_own_section_changes_no_job(tmp_path, monkeypatch):
    ours = "daskslurm: {name: sea, nodes: 4, exclusive: true, idle-timeout: 1m, sbatch-arg: [--hold], tuning: off}"
    theirs = "jobqueue:\n  other:\n    name: w\n    cores: 2\n    walltime: 12:00:00\n    account: 0123\n    job_mem: 9"
    (file := tmp_path / "jobqueue.yaml").write_text(f"{ours}\n{theirs}")
    monkeypatch.setenv("DASK_CONFIG", str(file))
    with dask.config.set(dask.config.collect([str(file)], env={})):
        settings = translate(cores=None, config_name="other").settings
    asked = "--time=12:00:00 --account=0123 --job-name=w --cpus-per-task=2 --mem=9 --ntasks=1"
    assert script.directives(settings) == asked.split()
    file.write_text("jobqueue: {slurm: {walltime: 24:00}}")
    with dask.config.set({"jobqueue.slurm.walltime": 1440}):
        assert translate().settings.time == "1440"
    assert (settings.name, settings.idle_timeout, settings.tuning) == (None, None, "off")


def test_the_scheduler_gets_what_this_process_has_set(monkeypatch):
    monkeypatch.syspath_prepend("/my/modules")
    with dask.config.set({"distributed.scheduler.allowed-failures": 9}):
        settings = translate().settings
    assert settings.scheduler_set["distributed.scheduler.allowed-failures"] == 9
    assert settings.scheduler_env["PYTHONPATH"].startswith("/my/modules")


def test_certificates_stay_out_of_the_job_script():
    settings = translate(security=Security.temporary()).settings
    assert "PRIVATE KEY" in str(settings.set) and "PRIVATE" not in script.write(settings, "python", [], {})


@pytest.mark.parametrize(
    ("word", "expanded"),
    [("w-$A", "w-1 2"), ("${A}x/${B:-/tmp}", "1 2x//tmp"), ("$(id) `id`;'$", "$(id) `id`;'$"), ("${A:-$(id)}", None)],
)
def test_only_variables_are_expanded_in_a_name(word, expanded):
    line = f"A='1 2'; printf '%s|' {batch.with_variables(word)}"
    assert subprocess.run(["sh", "-c", line], capture_output=True, text=True).stdout == f"{expanded or word}|"
