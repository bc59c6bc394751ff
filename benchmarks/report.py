"""Results as Markdown tables and a chart."""

import statistics

from benchmarks import computing, shared_files

OURS = "daskslurm"
COLUMNS = {
    "registered": ("all registered (s)", 1),
    "pandas": ("pandas has run (s)", 1),
    "merge": ("the merge (s)", 1),
    "merged": ("job start to result (s)", 1),
    "memory": ("node PSS (MiB)", 2**20),
    "release": ("release (s)", 1),
}


def _table(title, headers, rows):
    def cell(value):
        return (
            "-"
            if value is None
            else f"{value:.{0 if value >= 100 else 3 if value < 0.1 else 2}f}"
            if isinstance(value, float)
            else str(value)
        )

    lines = [headers, ["---"] * len(headers), *rows]
    return "\n".join([f"### {title}", "", *("| " + " | ".join(map(cell, line)) + " |" for line in lines), ""])


def _peers(title, results):
    names = [name for name in COLUMNS if name in results[OURS]]
    rows = [[launcher, *(own[name] / COLUMNS[name][1] for name in names)] for launcher, own in results.items()]
    peers = [own for launcher, own in results.items() if launcher != OURS]
    rows.append(
        ["**ratio to the best peer**", *(results[OURS][name] / min(own[name] for own in peers) for name in names)]
    )
    return _table(title, ["", *(COLUMNS[name][0] for name in names)], rows)


def _computations(title, results):
    launchers = (OURS, computing.STOCK, computing.RUNNER)
    names = [name for name in results[OURS] if f"{name}, CPU" in results[OURS]]
    times = {name: [results[launcher][name] for launcher in launchers] for name in names}
    large = [own for name, own in times.items() if name != "small tasks"]
    times["**geometric mean, without small tasks**"] = list(map(statistics.geometric_mean, zip(*large, strict=True)))
    rows = [[name, *own, own[0] / own[1], own[0] / own[2]] for name, own in times.items()]
    return _table(title, ["seconds", *launchers, *(f"ratio to {peer}" for peer in launchers[1:])], rows)


def _pressure(results):
    shares = [name.removesuffix(", seconds") for name in results[OURS] if name.endswith(", seconds")]
    rows = [
        [
            *(share, launcher, own[f"{share}, seconds"], own[f"{share}, spilled"] / 1e9),
            *(sum(run[f"{share}, {kind}"] for run in own["runs"]) for kind in ("pauses", "deaths")),
        ]
        for share in shares
        for launcher, own in results.items()
    ]
    return _table(
        "Memory pressure", ["data", "", "seconds", "GB spilled", "pauses, all runs", "deaths, all runs"], rows
    )


def _slowfs(results):
    best = min(own["pandas"] for launcher, own in results.items() if not launcher.startswith(OURS))
    rows = [
        [launcher, own["pandas"], own["pandas"] / best, own["release"], own["metadata"], own["reads"]]
        for launcher, own in results.items()
    ]
    headers = ["", "pandas has run (s)", "ratio to the best peer", "release (s)", "metadata requests", "reads"]
    return _table("From slowfs; requests are those of each node but the first", headers, rows)


def _slowfs_growth(results):
    rows = [
        [nodes, own["metadata"], own["reads"], own["first metadata"], shared_files.server_seconds(own, int(nodes))]
        for nodes, own in results.items()
    ]
    rows.append(["1000, projected", None, None, None, shared_files.server_seconds([*results.values()][-1], 1000)])
    headers = ["nodes", "metadata requests of a node", "its reads", "the first node's requests", "server busy (s)"]
    return _table("From slowfs, by size", headers, rows)


def _bursts(results):
    rows, measured = [], _rows(results, "seconds", "node_seconds", "calls")
    for ours, peer in zip(measured[::2], measured[1::2], strict=True):
        rows += [ours, peer, ["**ratio**", *(one / other for one, other in zip(ours[1:], peer[1:], strict=True))]]
    return _table("Three bursts", ["", "waiting for results (s)", "node-seconds", "calls to sbatch and scancel"], rows)


def _security(results):
    stock = results["none"]
    rows = [
        [name, own["bytes"] / 1e6, own["bytes"] / stock["bytes"], own["tasks"], own["tasks"] / stock["tasks"]]
        for name, own in results.items()
    ]
    return _table("Security", ["", "MB/s", "ratio", "tasks/s", "ratio"], rows)


def _profile(results):
    total = sum(own["cpu"] for own in results.values())
    rows = [
        [kind, own["cpu"], f"{own['cpu'] / total:.0%}", own["memory"] / 2**20 or None]
        for kind, own in sorted(results.items(), key=lambda item: -item[1]["cpu"])
    ]
    return _table("Profile", ["", "CPU on all nodes (s)", "share", "PSS on a worker node (MiB)"], rows)


def _rows(results, *names):
    return [[key, *(own[name] for name in names)] for key, own in results.items()]


def tables(results):
    makers = {
        "compute-1": lambda own: _computations("Computations, with one thread a worker", own),
        "compute-4": lambda own: _computations("Computations, with four threads a worker", own),
        "pressure": _pressure,
        "slowfs": _slowfs,
        "slowfs-growth": _slowfs_growth,
        "start-4": lambda own: _peers("4 workers on each node", own),
        "start-8": lambda own: _peers("8 workers on each node", own),
        "merge": lambda own: _peers("The merge", own),
        "shaped": lambda own: _peers("eth0 at 1 Gbit/s, the peer on Dask's default interface", own),
        "profile": _profile,
        "security": _security,
        "files": lambda own: _table("File operations of a node", ["workers", "operations"], own.items()),
        "idle": lambda own: _table(
            "Idle CPU", ["", "% of a core"], [[name, share and share * 100] for name, share in own.items()]
        ),
        "growth": lambda own: _table(
            "CPU seconds to start and stop", ["nodes", "first node", "any other"], _rows(own, "head", "other")
        ),
        "rendezvous": lambda own: _table(
            "Rendezvous",
            ["agents", "seconds", "file operations each", "messages each"],
            _rows(own, "seconds", "files", "messages"),
        ),
        "faults": lambda own: _table(
            "Fault to nodes released", ["", "seconds", "target"], _rows(own, "seconds", "target")
        ),
        "bursts": _bursts,
        "transfers": lambda own: _table("Seconds to move an array", ["", OURS, computing.STOCK, "ratio"], own),
        "small-tasks": lambda own: _table(
            "200,000 small tasks",
            ["", "seconds", "the scheduler's CPU seconds", "its peak MiB"],
            _rows(own, "seconds", "cpu", "memory"),
        ),
        "registering": lambda own: _table("CPU seconds to register", ["workers", OURS, "Dask's scheduler"], own),
        "resume": lambda own: _table("Resuming", ["", ""], own.items()),
        "journal": lambda own: _table("100,000 empty tasks", ["", ""], own.items()),
        "journal-week": lambda own: _table("The journal of a week on 1,000 nodes", ["", ""], own.items()),
        "jobqueue": lambda own: _table(
            "Seconds from the constructor of SLURMCluster",
            ["", "it has returned", "first result", "all workers"],
            _rows(own, "made", "first", "all"),
        ),
        "time-limit": lambda own: _table(
            "Three times the time limit",
            ["", "answer", "finished tasks run again", "seconds", "node-seconds"],
            _rows(own, "answer", "again", "seconds", "node_seconds"),
        ),
        "joins": lambda own: _table(
            "The head as jobs join", ["jobs", "ms for a join", "ms for a tick"], _rows(own, "join", "tick")
        ),
        "quick": lambda own: _table("Quick things", ["", "seconds"], own.items()),
    }
    return "\n".join(make(results[name]) for name, make in makers.items() if name in results)


def chart(results, path):
    from matplotlib.figure import Figure

    panels = [name for name in ("start-4", "start-8") if name in results]
    if not panels:
        return
    figure = Figure(figsize=(9, 2.8), layout="constrained")
    for axes, name in zip(figure.subplots(1, len(panels), sharey=True, squeeze=False)[0], panels, strict=True):
        launchers = list(results[name])[::-1]
        colours = ["#1f77b4" if launcher == OURS else "#aaaaaa" for launcher in launchers]
        axes.bar_label(
            axes.barh(launchers, [results[name][one]["pandas"] for one in launchers], color=colours), fmt=" %.1f"
        )
        axes.set(
            title=f"{name.removeprefix('start-')} workers on each node", xlabel="seconds until pandas has run on all"
        )
        axes.margins(x=0.12)
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)
