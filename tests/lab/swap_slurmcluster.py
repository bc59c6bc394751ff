"""A plugin that runs dask-jobqueue's installed tests on our class. It has the fixtures that its package leaves out."""

import dask_jobqueue
import pytest
from distributed.utils_test import cleanup, loop, loop_in_thread  # noqa: F401

import daskslurm

dask_jobqueue.SLURMCluster = daskslurm.SLURMCluster


@pytest.fixture
def Cluster():
    return daskslurm.SLURMCluster


@pytest.fixture
def EnvSpecificCluster():
    return daskslurm.SLURMCluster
