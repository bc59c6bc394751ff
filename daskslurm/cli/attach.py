import os
import shutil
import sys
import zlib
from typing import TYPE_CHECKING

import click

from daskslurm import text
from daskslurm.cli import output
from daskslurm.errors import DaskSlurmError, UsageError

if TYPE_CHECKING:
    from daskslurm.slurm.job import SlurmJob

_MOST_PANES = 16
_SMALLEST_PANE = (38, 7)  # columns, rows


@click.command("attach")
@click.argument("job", required=False)
@click.option("--nodes", "wanted", metavar="NODES", help="Only these, such as node[01-02].")
@click.option("--no-sync", is_flag=True, help="Type into one pane at a time.")
def command(job: str | None, wanted: str | None, no_sync: bool) -> None:
    """Open tmux, with a shell on every node of a job, and of the jobs that have joined its cluster.

    What you type goes to all the panes of a window.

    \b
    Example:
      daskslurm attach 4711 --nodes 'node[01-04]'
    """
    from daskslurm.jobs import membership
    from daskslurm.slurm import clusters, commands, task

    if not shutil.which("tmux"):
        raise DaskSlurmError("tmux is not on PATH", "install it, load its module, or use `daskslurm exec`")
    commands.require("srun")
    known = membership.allocations(job)
    held = next(iter(known.values()))[0]
    asked = task.expand(wanted) if wanted else list(known)
    matches = {one: [label for label, (_, node) in known.items() if one in (label, node)] for one in asked}
    if not asked or (strangers := [one for one in asked if not matches[one]]):
        named = text.hosts(strangers) if asked else repr(wanted)
        raise UsageError(f"job {held.id} has no node {named}", f"it has {text.hosts(known)}")
    nodes = list(dict.fromkeys(label for labels in matches.values() for label in labels))
    subset = f"-{zlib.crc32(text.hosts(nodes).encode()):08x}" if set(nodes) != held.shares.keys() else ""
    name = f"daskslurm-{held.cluster or clusters.local()}-{held.id}{subset}".replace(".", "_")
    if name not in _tmux("list-sessions", "-F", "#{session_name}", check=False).splitlines():
        # A tmux server that is already running keeps the variables of whatever shell started it.
        stale = dict(line.partition("=")[::2] for line in _tmux("show-environment", "-g", check=False).splitlines())
        unset = [f"--unset={variable}" for variable in stale.keys() - task.without_job(stale).keys()]
        _create(name, {label: ["env", *unset, *_shell(*known[label])] for label in nodes})
    for window in _tmux("list-windows", "-t", f"={name}", "-F", "#{window_id}").split():
        _tmux("set-option", "-w", "-t", window, "synchronize-panes", "off" if no_sync else "on")
    if os.environ.get("TMUX"):
        _tmux("switch-client", "-t", f"={name}")
    elif sys.stdin.isatty():
        os.execvp("tmux", ["tmux", "attach-session", "-t", f"={name}"])
    else:
        output.say(f"this is no terminal; from one, run `tmux attach -t {name}`")


def _shell(job: "SlurmJob", node: str) -> list[str]:
    from daskslurm.slurm import step

    ours = [
        f"{variable}={value}"
        for variable, value in step.variables(job).items()
        if variable == "PATH" or (variable.startswith("SLURM_") and variable != "SLURM_JWT")  # That is a secret.
    ]
    # An interactive shell ignores TERM, and would hold the nodes of an ended job until Slurm's KILL.
    shell = ["timeout", "--foreground", "--kill-after=0.5", "0", os.environ.get("SHELL") or "/bin/sh"]
    return [*ours, *step.shell_on(job, node, shell)]


def _tmux(*words: str, check: bool = True) -> str:
    import subprocess

    from daskslurm.slurm import task

    # tmux takes a word that ends in a semicolon for the end of its command.
    argv = ["tmux", *(word[:-1] + r"\;" if word.endswith(";") else word for word in words)]
    try:
        done = subprocess.run(argv, env=task.without_job(), capture_output=True, text=True, timeout=20)
    except subprocess.TimeoutExpired:
        raise DaskSlurmError("tmux does not answer", "check it with `tmux list-sessions`") from None
    if check and done.returncode:
        raise DaskSlurmError(f"tmux {words[0]} failed: {done.stderr.strip()}", "check that the job still runs")
    return done.stdout.strip()


def _create(session: str, shells: dict[str, list[str]]) -> None:
    columns, rows = shutil.get_terminal_size((160, 48))
    across = max(1, min(columns // _SMALLEST_PANE[0], rows // _SMALLEST_PANE[1]))  # tmux tiles in a square.
    per_window, nodes = min(across**2, _MOST_PANES), list(shells)
    for start in range(0, len(nodes), per_window):
        group = nodes[start : start + per_window]
        opener = ["new-session", "-s", session, "-x", str(columns), "-y", str(rows)]
        opener = [*(["new-window", "-t", f"={session}:"] if start else opener), "-d", "-n", text.hosts(group)]
        for node in group:
            window, pane = _tmux(*opener, "-P", "-F", "#{window_id} #{pane_id}", "--", *shells[node]).split()
            _tmux("set-option", "-p", "-t", pane, "@node", node)  # A shell's prompt would overwrite a title.
            _tmux("select-layout", "-t", window, "tiled")
            opener = ["split-window", "-t", window]
        looks = {"pane-border-status": "top", "pane-border-format": " #{@node} ", "remain-on-exit": "off"}
        for option, value in looks.items():
            _tmux("set-option", "-w", "-t", window, option, value)
