"""Starts from a model of a shared file system, which holds the environment and the import cache."""

import os
import shutil
import statistics
import sys

from benchmarks import peers
from tests.lab import slowfs

# A job this short may end before it has filled the cache, and the second then adds the rest.
FIRST_JOB = "daskslurm, first job"
FILLING = (FIRST_JOB, "daskslurm, second job")
OFF = "daskslurm, --import-cache off"
LAUNCHERS = (*FILLING, "daskslurm", OFF, "script, forkserver", "SLURMRunner", "SLURMCluster, forkserver")


def _empty_cache(site):
    shutil.rmtree(cache := site.user.state / "_imports", ignore_errors=True)
    for directory in (cache.parent, cache):
        directory.mkdir(mode=0o700, exist_ok=True)
        os.chown(directory, site.user.uid, site.user.uid)


def _once(site, launcher, nodes, per_node):
    """Every node's own caches are cold. The standard library, and the login host's view, stay on a local disk."""
    if launcher == FIRST_JOB:
        _empty_cache(site)
    lab = site.user.lab
    with slowfs.mounted(lab, lab.nodes, [sys.prefix, site.user.state / "_imports"]) as requests:
        times = peers.once(site, "daskslurm" if launcher in FILLING else launcher, nodes, per_node, site.interface)
        first, *others = [counts for counts in requests() if counts[0] > 10]
    metadata, reads = (statistics.median(counts) for counts in zip(*others, strict=True))
    return times | {"metadata": metadata, "reads": reads, "first metadata": first[0], "first reads": first[1]}


def compare(site, repeats, nodes):
    runs = {launcher: [] for launcher in LAUNCHERS}
    for _ in range(repeats):
        for launcher, own in runs.items():
            own.append(_once(site, launcher, nodes, 4))
    return {launcher: peers.medians(own) for launcher, own in runs.items()}


def growth(site, repeats, sizes):
    """With one worker on each node."""
    for launcher in FILLING:
        _once(site, launcher, 2, 1)
    return {nodes: peers.medians([_once(site, "daskslurm", nodes, 1) for _ in range(repeats)]) for nodes in sizes}


def server_seconds(measured, nodes):
    """How long the model's one server is busy with a start."""
    each, first = measured["metadata"] + measured["reads"], measured["first metadata"] + measured["first reads"]
    return (first + (nodes - 1) * each) * slowfs.SERVICE / 10**6
