"""Dask features that depend on addresses, or on connections other than a client's to the scheduler."""

import random

import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
from distributed import Client, WorkerPlugin, performance_report, worker_client
from distributed.comm import get_address_host, parse_address, resolve_address


class Tally:
    total = 0

    def add(self, amount):
        self.total += amount
        return self.total


class Tag(WorkerPlugin):
    def setup(self, worker):
        worker.tag = "tagged"


def nested():
    with worker_client() as client:
        return client.submit(sum, [1, 2, 3]).result()


with Client() as client:
    workers = list(client.nthreads())
    assert all(get_address_host(address).startswith("10.78.0.") for address in workers)
    assert all(resolve_address(address) == address and parse_address(address)[1] for address in workers)

    draws = client.run(lambda: (random.random(), np.random.random())).values()
    assert len({number for pair in draws for number in pair}) == 2 * len(workers)

    tally = client.submit(Tally, actor=True).result()
    assert [tally.add(amount).result() for amount in (2, 3)] == [2, 5]
    assert client.submit(np.sum, client.scatter(np.arange(5), direct=True)).result() == 10
    assert client.submit(nested).result() == 6
    client.register_plugin(Tag())

    with dask.config.set({"dataframe.shuffle.method": "p2p"}), performance_report("report.html"):
        frame = dd.from_pandas(pd.DataFrame({"key": np.arange(1000) % 7}), npartitions=4)
        assert frame.shuffle("key").map_partitions(lambda part: part.nunique()).compute().sum() == 7

    del tally
    client.restart()
    assert list(client.run(lambda dask_worker: dask_worker.tag).values()) == ["tagged"] * len(workers)
    print("all features work")
