"""The user's computation, once the cluster is ready: on two nodes, with one worker each."""

from benchmarks import peers

STOCK, RUNNER = "script", "SLURMRunner"


def _in_turn(site, repeats, launchers, work, threads, memory):
    runs = {launcher: [] for launcher in launchers}
    for _ in range(repeats):
        for launcher, own in runs.items():
            own.append(peers.once(site, launcher, 2, 1, site.interface, [work], threads, memory))
    return {launcher: peers.medians(own) for launcher, own in runs.items()}


def computations(site, repeats, threads):
    return _in_turn(site, repeats, ("daskslurm", STOCK, RUNNER), "computations", threads, memory=6000)


def pressure(site, repeats):
    return _in_turn(site, repeats, ("daskslurm", STOCK), "pressure", threads=2, memory=1000)
