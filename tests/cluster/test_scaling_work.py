"""Tasks and their data, as jobs join and leave."""

import pytest

from tests.cluster.test_scaling import notebook, presets  # noqa: F401

pytestmark = [pytest.mark.slurm, pytest.mark.concurrent, pytest.mark.usefixtures("presets")]


def test_a_shuffle_completes_if_a_worker_is_paused_as_its_job_drains(user):
    notebook(
        user,
        """
        import dask.dataframe as dd, distributed, pandas
        def part(number):
            if number == 5:
                distributed.secede()  # The other parts may need this worker's only thread.
                held_until("go")
            return pandas.DataFrame({"key": range(1000), "value": 1})
        def pause(dask_worker, value):
            dask_worker.memory_manager.memory_pause_fraction = 1e-6 if value else 0.8
        def count(dask_scheduler, state, name=""):
            return sum(task.state == state and name in task.prefix.name for task in dask_scheduler.tasks.values())
        with Cluster(cpus_per_task=1, mem="2G") as cluster, Client(cluster) as client:
            cluster.scale(2)
            client.wait_for_workers(2)
            first, job = jobs(cluster)
            there = workers(client, job)
            (here,) = set(client.nthreads()) - set(there)
            parts = [client.submit(part, number, workers=[here]) for number in range(6)]
            frame = dd.from_delayed(parts, meta={"key": int, "value": int}).shuffle("key", shuffle_method="p2p")
            total = client.compute(frame.map_partitions(lambda one: one.assign(value=2)).value.sum())
            # Dask leaves a paused worker the tasks that it has, so the other parts must be through before the pause.
            until(lambda: client.run_on_scheduler(count, state="memory", name="shuffle-transfer") == 5)
            client.run(pause, value=True, workers=there)
            until(lambda: client.scheduler_info()["workers"][there[0]]["status"] == "paused")
            open("go", "w").close()
            until(lambda: client.run_on_scheduler(count, state="no-worker"))
            cluster.scale(1)
            until(lambda: jobs(cluster, "draining"))
            time.sleep(1)
            client.run(pause, value=False, workers=there)
            assert total.result(60) == 12000
            until(lambda: slurm_state(job) == "COMPLETED")
        """,
    )


def test_an_actor_that_another_worker_has_called_is_not_taken_to_have_a_copy(user):
    printed = notebook(
        user,
        """
        class Counter:
            def one(self):
                return 1
        with Cluster(cpus_per_task=1, mem="1G") as cluster, Client(cluster) as client:
            cluster.scale(2)
            client.wait_for_workers(2)
            first, job = jobs(cluster)
            (here,) = set(client.nthreads()) - set(workers(client, job))
            actor = client.submit(Counter, actor=True, workers=workers(client, job), allow_other_workers=True)
            call = lambda: client.submit(lambda one: one.one().result(), actor, workers=[here], pure=False).result(60)
            assert call() == 1 and len(client.who_has()[actor.key]) == 2
            run("scancel", "--batch", "--signal=USR1", job)
            until(lambda: job in jobs(cluster, "draining"))
            time.sleep(3)
            assert job in jobs(cluster, "draining") and call() == 1
            late = client.submit(lambda one: (held_until("go"), one.one().result()), actor, workers=[here])
            until(lambda: lines("go.began"))
            run("scancel", job)
            with pytest.raises(Exception, match="Actor was lost"):
                late.result(30)
            assert here in client.nthreads()
            open("go", "w").close()
        """,
    )
    assert "is lost" in printed


@pytest.mark.parametrize(
    "options",
    [
        pytest.param('worker_option={"resources": {"slot": 1}}', marks=pytest.mark.long),
        pytest.param('worker_env={"DASK_DISTRIBUTED__WORKER__RESOURCES__SLOT": "1"}', marks=pytest.mark.long),
        pytest.param('config="slots.yaml"', marks=pytest.mark.long),
        "",
    ],
    ids=["option", "variable", "config", "dask's own config"],
)
def test_adapt_grows_for_tasks_that_wait_for_a_resource(user, options):
    slots = user.write("slots.yaml", "distributed: {worker: {resources: {slot: 1}}}")
    notebook(
        user,
        f"""
        shape = dict(cpus_per_task=2, mem="1G", threads_per_worker=2, workers_per_node=1)
        with Cluster(scheduler="here", **shape, {options}) as cluster, Client(cluster) as client:
            cluster.adapt(maximum=3)
            tasks = client.map(held_until, ["go"] * 3, resources={{"slot": 1}}, pure=False)
            until(lambda: len(lines("go.began")) == 3)
            open("go", "w").close()
            assert len(set(client.gather(tasks))) == 3
        """,
        env={} if options else {"DASK_CONFIG": str(slots)},
    )


def test_retired_workers_are_not_counted_and_are_made_up_for(user):
    printed = notebook(
        user,
        """
        with Cluster(cpus_per_task=2, mem="2G", workers_per_node=2) as cluster, Client(cluster) as client:
            rows = lambda: [job["workers"] for job in status(cluster)["jobs"] if job["state"] == "running"]
            cluster.scale(2)
            client.retire_workers(list(client.nthreads())[:1])
            until(lambda: rows() == [1, 2])
            second = jobs(cluster)[1]
            client.retire_workers(workers(client, second)[:1])
            until(lambda: rows() == [1, 1])
            assert status(cluster)["groups"][0]["workers"] == status(cluster)["workers"] == 2
            client.retire_workers(workers(client, second))
            until(lambda: rows() == [1, 2] and slurm_state(second) == "COMPLETED")
        """,
    )
    assert "Warning" not in printed, printed


def test_joblib_and_scatter_wait_for_a_first_worker(user):
    notebook(
        user,
        """
        import joblib
        options = dict(scheduler="here", cpus_per_task=1, mem="1G", sbatch_arg="--begin=now+4")
        with Cluster(**options) as cluster, Client(cluster) as client:
            cluster.scale(0)
            with pytest.raises(TimeoutError, match="none is on its way; call scale or adapt"):
                client.scatter(1, timeout=1)
            cluster.adapt(maximum=1, idle_after=1)
            until(lambda: not status(cluster)["jobs"])
            assert client.nthreads() == {}
            with joblib.parallel_config(backend="dask", wait_for_workers_timeout=2):
                assert joblib.Parallel()(joblib.delayed(abs)(-number) for number in range(5)) == list(range(5))
            until(lambda: not client.nthreads())
            assert client.scatter(5, timeout=1).result() == 5
        """,
    )


@pytest.mark.rapids
def test_a_gpu_group_grows_for_its_tasks_and_keeps_what_only_it_can_load(user, stand_in):
    user.write("on_gpus.py", ON_GPUS)
    printed = notebook(
        user,
        """
        import dask.dataframe as dd, pandas, on_gpus
        with Cluster(cpus_per_task=1, mem="2G") as cluster, Client(cluster) as client:
            cluster.adapt(maximum_nodes=1, group="gpu", idle_after=600)
            with pytest.raises(RuntimeError, match="it has no GPU, so it cannot read a graph that holds GPU objects"):
                client.submit(len, on_gpus.InGraph()).result(30)
            assert not status(cluster)["jobs"][1:]

            frame = dd.from_pandas(pandas.DataFrame({"a": range(4)}), npartitions=2) + 1
            job = client.submit(on_gpus.job, client.compute(frame), resources={"gpu": 1}).result(90)
            with dask.annotate(resources={"gpu": 1}):
                placed = frame.map_partitions(lambda one: one.assign(a=int(on_gpus.job())), meta=frame).compute()
            assert jobs(cluster)[1:] == [job] and set(placed.a) == {int(job)}

            nested = client.submit(lambda: {"model": (on_gpus.Tensor(),)}, resources={"gpu": 1})
            scattered = client.scatter(on_gpus.Tensor(), workers=workers(client, job))
            plain = client.scatter(list(range(9)), workers=workers(client, job))
            wait(nested)
            cluster.scale(0, group="gpu")
            until(lambda: "no other GPU worker is there" in (status(cluster)["groups"][1]["note"] or ""))
            assert client.submit(lambda *both: len(both), nested, scattered, resources={"gpu": 1}).result(30) == 2
            keys = {nested.key, scattered.key}
            del nested, scattered
            until(lambda: not keys & client.who_has().keys())
            cluster.scale(0, group="gpu")
            until(lambda: slurm_state(job) == "COMPLETED")
            assert client.gather(plain) == list(range(9))
            cluster.scale(1, group="gpu")
            until(lambda: jobs(cluster)[1:])
        """,
        env=stand_in,
    )
    assert "group gpu has GPUs, but the scheduler's host has none" in printed, printed


ON_GPUS = """
import os

def job(*_):
    return os.environ["SLURM_JOB_ID"]

def load(*_):
    if not os.environ.get("CUDA_VISIBLE_DEVICES"):
        raise RuntimeError("no CUDA-capable device is detected")
    return Tensor()

class Tensor:
    '''Like PyTorch's, it can be unpickled only where there is a GPU, and its type does not say so.'''
    def __reduce__(self):
        return load, ()

class InGraph:
    def __reduce__(self):
        return load, ("cudf",)
"""


@pytest.mark.long
def test_adapt_sees_the_demand_of_resume(user):
    notebook(
        user,
        """
        from daskslurm import resume
        def job_of(number):
            time.sleep(0.01)
            return os.environ["SLURM_JOB_ID"]
        with Cluster(scheduler="here", cpus_per_task=1, mem="1G") as cluster, Client(cluster):
            cluster.adapt(minimum=0, maximum=3)
            assert len(set(resume.map(job_of, range(6000), store="sweep"))) == 3
        """,
    )
