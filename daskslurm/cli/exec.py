from typing import TYPE_CHECKING

import click

from daskslurm import text
from daskslurm.cli import flags, output

if TYPE_CHECKING:
    from daskslurm.slurm.job import SlurmJob

_MOST_STEPS = 16  # at once
# Output travels as short labelled lines of base64, which srun neither splits nor mixes. The status comes last.
_WRAPPER = r"""{ "$@" 2>&1 </dev/null; printf '\n%s' $?; } | base64 | sed "s/^/$SLURMD_NODENAME /" """


@click.command("exec", context_settings=flags.TAKES_COMMAND)
@click.argument("words", metavar="[JOB] -- COMMAND...", nargs=-1, type=click.UNPROCESSED)
def command(words: tuple[str, ...]) -> int:
    """Run a command on every node of a job, and of the jobs that have joined its cluster.

    Equal output is folded over host ranges. The exit status is the highest of any node.

    \b
    Example:
      daskslurm exec 4711 -- nvidia-smi -L
    """
    from concurrent.futures import ThreadPoolExecutor

    from daskslurm.errors import Status
    from daskslurm.jobs import membership
    from daskslurm.rundir import names
    from daskslurm.slurm import commands

    named, argv = flags.job_and_command(words, "exec", lambda word: bool(names.job_of(word)))
    commands.require("srun")
    nodes = membership.allocations(named)
    jobs = {(job.id, job.cluster): job for job, _ in nodes.values()}
    with ThreadPoolExecutor(_MOST_STEPS) as pool:
        results = dict(zip(jobs, pool.map(lambda job: _run_in(job, argv), jobs.values()), strict=True))
    outputs = {label: results[job.id, job.cluster][node][0] for label, (job, node) in nodes.items()}
    statuses = {label: results[job.id, job.cluster][node][1] for label, (job, node) in nodes.items()}
    for hosts, printed in text.fold(outputs):
        for line in printed.splitlines():
            click.echo(f"{hosts}: {line}")
    failures = {node: "no answer" if code is None else f"exit {code}" for node, code in statuses.items() if code != 0}
    for hosts, how in text.fold(failures):
        output.say(f"{hosts}: {how}")
    return max(Status.UNAVAILABLE if code is None else code for code in statuses.values())


def _run_in(job: "SlurmJob", argv: list[str]) -> dict[str, tuple[str, int | None]]:
    """Return each node's output and exit status."""
    import base64
    import shlex
    import subprocess

    from daskslurm.slurm import step

    script = f"set -- {shlex.join(argv)}; {_WRAPPER}"  # It is one word, since srun takes a lone colon for another step.
    options = ["--job-name=daskslurm-exec", "--immediate=60"]
    srun = step.on_every_node(job, ["sh", "-c", script], options, overlap=True)
    done = subprocess.run(srun, env=step.variables(job), stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, text=True)
    encoded: dict[str, list[str]] = {node: [] for node in job.shares}
    for node, _, piece in (line.partition(" ") for line in done.stdout.splitlines()):
        encoded.get(node, []).append(piece)
    results = {}
    for node, pieces in encoded.items():
        printed, newline, status = base64.b64decode("".join(pieces)).decode(errors="replace").rpartition("\n")
        results[node] = printed.removesuffix("\n"), int(status) if newline and status.isdigit() else None
    return results
