import click

from daskslurm import text
from daskslurm.cli import flags, output

# Output travels as short labelled lines of base64, which srun neither splits nor mixes. The status comes last.
_WRAPPER = r"""{ "$@" 2>&1 </dev/null; printf '\n%s' $?; } | base64 | sed "s/^/$SLURMD_NODENAME /" """


@click.command("exec", context_settings=flags.TAKES_COMMAND)
@click.argument("words", metavar="[JOB] -- COMMAND...", nargs=-1, type=click.UNPROCESSED)
def command(words: tuple[str, ...]) -> int:
    """Run a command on every node of a job.

    Equal output is folded over host ranges. The exit status is the highest of any node.

    \b
    Example:
      daskslurm exec 4711 -- nvidia-smi -L
    """
    import base64
    import shlex
    import subprocess

    from daskslurm.errors import Status
    from daskslurm.jobs import lookup
    from daskslurm.rundir import names
    from daskslurm.slurm import commands, step

    named, argv = flags.job_and_command(words, "exec", lambda word: bool(names.job_of(word)))
    commands.require("srun")
    job = lookup.allocation(named)
    script = f"set -- {shlex.join(argv)}; {_WRAPPER}"  # as one word: to srun, a lone colon starts another step
    options = ["--job-name=daskslurm-exec", "--immediate=60"]
    srun = step.on_every_node(job, ["sh", "-c", script], options, overlap=True)
    done = subprocess.run(srun, env=step.variables(job), stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, text=True)
    encoded: dict[str, list[str]] = {node: [] for node in job.shares}
    for node, _, piece in (line.partition(" ") for line in done.stdout.splitlines()):
        encoded.get(node, []).append(piece)
    outputs, statuses = {}, {}
    for node, pieces in encoded.items():
        printed, newline, status = base64.b64decode("".join(pieces)).decode(errors="replace").rpartition("\n")
        statuses[node] = int(status) if newline and status.isdigit() else None
        outputs[node] = printed.removesuffix("\n")
    for hosts, printed in text.fold(outputs):
        for line in printed.splitlines():
            click.echo(f"{hosts}: {line}")
    failures = {node: "no answer" if code is None else f"exit {code}" for node, code in statuses.items() if code != 0}
    for hosts, how in text.fold(failures):
        output.say(f"{hosts}: {how}")
    return max(Status.UNAVAILABLE if code is None else code for code in statuses.values())
