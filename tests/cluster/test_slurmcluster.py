"""`SLURMCluster` beside dask-jobqueue's, under that package's own tests, and in tools that build one."""

import json
from importlib.util import find_spec
from pathlib import Path
from xml.etree import ElementTree

import pytest

from tests.cluster.test_scaling import assert_no_job_is_left, notebook
from tests.lab.user import PROJECT, found

pytestmark = pytest.mark.slurm
CONFIG = """
jobqueue:
  slurm: {cores: 2, processes: 1, memory: 1500MB, queue: main, walltime: '00:09:00', name: centre, project: old}
  other: {cores: 3, memory: 1GiB, job-extra: ['--nice=3'], header-skip: ['-p '], extra: ['--resources', 'A=2']}
"""
BUSY = {
    "cores": 4,
    "processes": 2,
    "memory": "3GB",
    "job_cpu": 1,
    "job_mem": "1500M",
    "account": "abc",
    "name": "w-$OWN",
    "log_directory": "logs/a",
    "local_directory": "${TMPDIR:-/tmp}/own-$OWN",
    "shebang": "#!/bin/sh",
    "job_extra_directives": ["--comment='a b'", "--gres=gpu:1"],
    "job_script_prologue": ["#SBATCH --nice=7", "OWN=x", "false", "export FROM_PROLOGUE=$OWN OMP_NUM_THREADS=8"],
    "worker_extra_args": ["--resources", '"GPU=1 B=2"', "--preload mark.py", "--lifetime 1h", "--lifetime-restart"],
}
CASES = {
    "many arguments": (2, BUSY),
    "a centre's file alone": (1, {}),
    "older spellings in a named section": (3, {"config_name": "other"}),
    "no nanny": (1, {"nanny": False, "worker_extra_args": ["--nthreads", "5", "--memory-limit=9GB"]}),
    "memory for each CPU": (1, {"job_directives_skip": ["--mem"], "job_extra_directives": ["--mem-per-cpu=600M"]}),
    "TLS": (1, {"security": True, "python": "python", "shared_temp_directory": "."}),
}


def compare(user, workers, arguments, env=None):
    import yaml
    from dask_jobqueue import config

    # dask-jobqueue needs every key in a named section.
    centre = yaml.safe_load(CONFIG)
    defaults = yaml.safe_load(Path(config.__file__).with_name("jobqueue.yaml").read_text())["jobqueue"]["slurm"]
    centre["jobqueue"]["other"] = defaults | centre["jobqueue"]["other"]
    user.env["DASK_CONFIG"] = str(user.write("jobqueue.yaml", yaml.safe_dump(centre)))
    user.write("mark.py", "def dask_setup(worker): worker.preloaded = True")
    given = json.dumps(
        arguments | {"expected_workers": workers, "scheduler_options": {"host": "login", "dashboard_address": ":0"}}
    )
    ours, theirs = (
        found(user.run(["python", "jobqueue_pair.py", package, given], env=env))
        for package in ("daskslurm", "dask_jobqueue")
    )
    assert ours["workers"] == theirs["workers"], (ours["workers"], theirs["workers"])
    assert ours == theirs and len(ours["workers"]) == workers
    return ours


@pytest.mark.concurrent
@pytest.mark.parametrize(
    "case", [pytest.param(name, marks=[pytest.mark.long] * (index > 0)) for index, name in enumerate(CASES)]
)
def test_both_classes_give_the_same_request_and_the_same_workers(user, case):
    compare(user, *CASES[case])


@pytest.mark.rapids
@pytest.mark.long
def test_both_classes_start_the_same_workers_of_dask_cuda(user, stand_in):
    arguments = {"worker_command": "dask_cuda.cli", "job_extra_directives": ["--gres=gpu:2"], "job_mem": "3G"}
    compare(user, 2, arguments | {"worker_extra_args": ["--resources GPU=1"]}, stand_in)


@pytest.mark.concurrent
def test_its_methods(user):
    notebook(
        user,
        """
        import asyncio, gc
        from daskslurm import SLURMCluster
        queued = lambda: len(run("squeue", "--me", "-h", "-t", "PD,R").splitlines())
        shape = {"cores": 2, "memory": "600MB", "job_cpu": 1, "name": "sea"}
        with SLURMCluster(**shape, job_extra_directives=["--hold"]) as held:
            assert not queued() and not held.workers and held.name == "sea"
            assert held.job_script().startswith("#!/usr/bin/env bash") and "--mem=573M" in held.job_script()
            for size, count in (({"n": 3}, 2), ({"jobs": 1}, 1), ({"cores": 5}, 3), ({"memory": "1GB"}, 2), ({}, 0)):
                held.scale(**size)
                assert len(held.requested) == 2 * count
                until(lambda: len(held.workers) == count == queued())
            adaptive = held.adapt(minimum_cores=3, maximum_memory="2GB")
            assert (adaptive.minimum, adaptive.maximum) == (4, 6)
            until(lambda: len(held.workers) == 2)
            other = SLURMCluster(**shape).scheduler_address
            gc.collect()
            Client(other, timeout=10).close()
            assert other != held.scheduler.address
        held.scale(0)
        assert not queued()

        async def main():
            prologue = ["trap 'touch trapped' EXIT"]
            async with SLURMCluster(1, **shape, processes=1, env_extra=prologue, asynchronous=True) as cluster:
                async with Client(cluster, asynchronous=True) as client:
                    await cluster.wait_for_workers(1)
                    assert len(cluster.scheduler.workers) == 1 and "Scheduler" in await cluster.get_logs()
                    cluster.adapt(maximum_jobs=1, interval="500ms", wait_count=4, target_duration="77s")
                    assert await client.submit(sum, [1, 2]) == 3
                    while cluster.scheduler.workers:
                        await asyncio.sleep(0.1)
                    assert await client.run_on_scheduler(dask.config.get, "distributed.adaptive.target-duration") == 77
        asyncio.run(main())
        """,
    )
    assert_no_job_is_left(user)
    assert (user.directory / "trapped").exists()


# These of dask-jobqueue's tests use its job classes, its scheduler, its files, or the text of its script or errors.
ON_INTERNALS = """
adapt adapt_parameters basic cluster command_template default_number_of_worker_processes deprecation_env_extra
deprecation_extra deprecation_header_skip deprecation_job_extra deprecation_project docstring_cluster forward_ip
import_scheduler_options_from_config job job_script jobqueue_job_call scheduler_options scheduler_options_interface
security security_temporary security_temporary_defaults wrong_parameter_error
"""


@pytest.mark.long
@pytest.mark.skipif(not find_spec("pytest_asyncio"), reason="needs pytest-asyncio")
def test_the_tests_of_dask_jobqueue(user, alter):
    alter(
        "login", "ip address add 10.77.0.251/24 dev eth0 label eth0:scheduler", "ip address del 10.77.0.251/24 dev eth0"
    )
    for number, node in enumerate(user.lab.nodes, 101):
        address = f"10.77.0.{number}/24 dev eth0"
        alter(node.name, f"ip address add {address} label eth0:worker", f"ip address del {address}")
    user.write("swap_slurmcluster.py", (PROJECT / "tests/lab/swap_slurmcluster.py").read_text())
    modules = [f"dask_jobqueue.tests.test_{name}" for name in ("slurm", "jobqueue_core", "job")]
    pytest_options = [
        "-p",
        "swap_slurmcluster",
        "-p",
        "no:cacheprovider",
        "--junitxml=report.xml",
        "--tb=short",
        "-k",
        "not runner",
    ]
    printed = user.run(["python", "-m", "pytest", *pytest_options, "--pyargs", *modules], status=None, deadline=900)
    cases = ElementTree.parse(user.directory / "report.xml").iter("testcase")
    outcomes = [(case.get("name").partition("[")[0], {part.tag for part in case}) for case in cases]
    failed = sorted({name for name, parts in outcomes if parts & {"failure", "error"}})
    assert failed == sorted(f"test_{name}" for name in ON_INTERNALS.split()), printed
    assert ("test_basic", set()) in outcomes  # Two modules have a test of this name.


ARGUMENTS = {"cores": 1, "memory": "2GB", "walltime": "00:05:00"}


@pytest.mark.jupyter
@pytest.mark.concurrent
def test_as_the_factory_of_dask_labextension(user):
    factory = {"module": "daskslurm", "class": "SLURMCluster", "args": [], "kwargs": ARGUMENTS}
    user.env["DASK_CONFIG"] = str(user.write("lab.yaml", json.dumps({"labextension": {"factory": factory}})))
    notebook(
        user,
        """
        import asyncio
        async def main():
            from dask_labextension.manager import DaskClusterManager
            manager = DaskClusterManager()
            model = await manager.start_cluster(configuration={"workers": 1})
            while not manager.get_cluster(model["id"])["workers"]:
                await asyncio.sleep(0.1)
            model = manager.adapt_cluster(model["id"], 1, 2)
            assert (model["adapt"], model["cores"]) == ({"minimum": 1, "maximum": 2}, 1)
            await manager.scale_cluster(model["id"], 0)
            await manager.close_cluster(model["id"])
        asyncio.run(main())
        """,
    )
    assert_no_job_is_left(user)


@pytest.mark.long
@pytest.mark.skipif(not find_spec("esmvalcore"), reason="needs ESMValCore")
def test_as_the_cluster_of_esmvaltool(user):
    profile = {"cluster": {"type": "daskslurm.SLURMCluster", "n_workers": 1, **ARGUMENTS}}
    config = user.write("esmvaltool/dask.yml", json.dumps({"dask": {"use": "slurm", "profiles": {"slurm": profile}}}))
    code = "from esmvalcore.config._dask import get_distributed_client; import socket\n"
    code += "with get_distributed_client() as client: print('ran on', client.submit(socket.gethostname).result())"
    assert "ran on node0" in user.python(code, env={"ESMVALTOOL_CONFIG_DIR": str(config.parent)})
    assert_no_job_is_left(user)
