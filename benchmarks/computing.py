"""The user's computation, once the cluster is ready: on two nodes, with one worker each."""

from benchmarks import peers
from benchmarks.costs import ONE_EACH
from tests.lab.user import found

STOCK, RUNNER = "script", "SLURMRunner"


def in_turn(site, repeats, launchers, work, threads, memory):
    runs = {launcher: [] for launcher in launchers}
    for launcher in peers.turns(launchers, repeats):
        runs[launcher].append(peers.once(site, launcher, 2, 1, site.interface, [work], threads, memory))
    return {launcher: peers.medians(own) for launcher, own in runs.items()}


def computations(site, repeats, threads):
    return in_turn(site, repeats, ("daskslurm", STOCK, RUNNER), "computations", threads, memory=6000)


def pressure(site, repeats):
    return in_turn(site, repeats, ("daskslurm", STOCK, RUNNER), "pressure", threads=2, memory=1000)


def resuming(site, repeats):
    shapes = {"sweep": (2, 4), "array": (1, 1), "million": (1, 1)}  # the workers of each node, and their threads
    rows = {}
    for name, (workers, threads) in shapes.items():
        up = f"exec daskslurm up --device cpu --workers-per-node {workers} --threads-per-worker {threads}"
        figures = found(site.batch(["--nodes=2", "--time=60"], f"{up} -- python resuming.py {name} {repeats}"))
        rows |= {f"{name}: {label}": figure for label, figure in figures.items()}
    return rows


def transfers(site, repeats):
    common = f"--scheduler-file stock.json --no-dashboard --interface {site.interface}"
    scripts = {
        "daskslurm": f"exec daskslurm up {ONE_EACH} -- python transfers.py",
        STOCK: f"""rm -f stock.json; dask scheduler {common} --port 0 --dashboard-address :0 &
            srun --ntasks-per-node=1 --whole dask worker {common} --nthreads 1 --memory-limit 0 &
            python transfers.py stock.json""",
    }
    runs = {launcher: [] for launcher in scripts}
    for launcher in peers.turns(list(scripts), repeats):
        runs[launcher].append(found(site.batch(["--nodes=2"], scripts[launcher])))
    ours, stock = (peers.medians(own) for own in runs.values())
    return [[name, ours[name], stock[name], ours[name] / stock[name]] for name in runs[STOCK][0]]
