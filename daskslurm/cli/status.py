import json
import time
from typing import TYPE_CHECKING, Any

import click

from daskslurm import text
from daskslurm.cli import output
from daskslurm.errors import Status as Exit

if TYPE_CHECKING:
    from daskslurm.jobs.status import ClusterStatus
    from daskslurm.rundir.records import JobRow

_MOST_ENDED = 5
_CUT_SHORT = {Exit.TIME_LIMIT: "timed out", Exit.CANCELLED: "cancelled", Exit.INTERRUPTED: "interrupted"}


@click.command("status")
@click.argument("job", required=False)
@click.option("--json", "as_json", is_flag=True, help="For scripts: a list of clusters, or one for JOB.")
def command(job: str | None, as_json: bool) -> None:
    """List your clusters, or show one in full.

    \b
    Example:
      daskslurm status 4711
    """
    from daskslurm.jobs import lookup

    if job:
        found = lookup.find(job)
        if as_json:
            click.echo(json.dumps(_describe(found), indent=2))
        else:
            _show_one(found)
        return
    lookup.prune()
    known = lookup.known_clusters(None) if as_json else lookup.known_clusters()
    live = [one for one in known if one.may_be_live]
    listed = live + [one for one in known if not one.may_be_live][: None if as_json else _MOST_ENDED]
    rows = [_describe(one) for one in listed]
    if as_json:
        click.echo(json.dumps(rows, indent=2))
    elif rows:
        cells = [_row(row | {"job": lookup.shown_id(one.job)}) for one, row in zip(listed, rows, strict=True)]
        headers = ["JOB", "STATE", "NODES", "WORKERS", "MODE", "TIME LEFT"]
        if any(row["name"] for row in rows):
            headers.append("NAME")
            cells = [[*line, row["name"] or "-"] for line, row in zip(cells, rows, strict=True)]
        output.table(headers, cells)
    else:
        click.echo("You have no clusters. `daskslurm submit` starts one.")


def _describe(found: "ClusterStatus") -> dict[str, Any]:
    from daskslurm.jobs import control, scaling, waiting
    from daskslurm.jobs.status import State, was_killed
    from daskslurm.protocol.hellos import Load, Status
    from daskslurm.report import dashboard
    from daskslurm.rundir.records import Jobs, JobState, Progress
    from daskslurm.rundir.store import Unreadable

    run, ready, entry, outcome = found.run, found.ready, found.entry, found.outcome
    state, problem = str(found.state), found.problem
    progress = submission = answer = detail = name = usage = None
    jobs: tuple[JobRow, ...] = ()
    try:
        detail = outcome.reason if outcome else waiting.describe(found) if found.live and not ready else None
        progress, submission = run.read(Progress) if run else None, found.submission
        if run and state == State.RUNNING and not (answer := control.ask(run, Status)):
            state = State.KILLED if was_killed(found) else "unreachable"
        name = (found.stored_settings() or {}).get("name")
        usage = answer.usage if answer else (run.read_summary() or {}).get("usage") if run and outcome else None
        if answer:
            jobs = answer.jobs
        elif run and outcome:
            jobs = (run.read(Jobs) or Jobs()).jobs
    except Unreadable as error:
        problem = error
    load = answer.snapshot if answer else Load()
    causes = usage.get("restarts") if usage else None
    planned_workers = progress.workers if progress else None
    nodes = progress.nodes if progress else (entry.nodes or None) if entry else None
    if answer and answer.groups:
        nodes = sum(job.nodes for job in jobs if job.state in (JobState.RUNNING, JobState.DRAINING))
    running = entry and entry.end and found.live and found.state != State.PENDING
    return {
        "job": found.job.id,
        "cluster": None if found.job.is_local else found.job.cluster,
        "name": name,
        "state": state,
        "detail": str(problem) if problem else detail,
        "nodes": nodes,
        "workers": planned_workers if load.workers is None else load.workers,
        "mode": progress.mode if progress else submission.mode if submission else None,
        "seconds_left": max(0, round((entry.end or 0) - time.time())) if entry and running else None,
        "transport": ready.transport if ready else None,
        "scheduler_address": ready.address if ready else None,
        "scheduler_file": ready.scheduler_file if ready else None,
        "dashboard_link": dashboard.link_for_owner(ready, dashboard.template() or ready.link_template)
        if ready
        else None,
        "memory_used": load.memory_used,
        "memory_limit": load.memory_limit,
        "restarts": answer.restarts if answer else sum(causes.values()) if causes is not None else None,
        "lost_nodes": sorted(answer.lost) if answer else None,
        "exit_status": outcome.status if outcome else None,
        "run_directory": str(run.path) if run else None,
        "usage": usage,
        "part_of": found.part_of,
        "jobs": [_job(job) for job in jobs],
        "groups": [
            {"group": one.name, "size": scaling.in_words(one.size) or None, "nodes": one.nodes, "workers": one.workers}
            | {"paused": one.paused, "note": one.note or None}
            for one in (answer.groups if answer else ())
        ],
    }


def _job(job: "JobRow") -> dict[str, Any]:
    return {
        "job": job.job or None,
        "group": job.group,
        "state": job.state,
        "nodes": job.nodes,
        "hosts": list(job.hosts),
        "workers": job.workers,
        "reason": job.reason or None,
        "seconds_left": None if job.seconds_left is None else round(job.seconds_left),
    }


def _show_jobs(one: dict[str, Any]) -> None:
    rows = []
    for job in one["jobs"]:
        left = job["seconds_left"] and text.duration(job["seconds_left"])
        cells = (job["job"], job["group"], job["state"], text.hosts(job["hosts"]) or job["nodes"], job["workers"], left)
        rows.append([str(cell or "-") for cell in (*cells, job["reason"])])
    if rows:
        click.echo()
        output.table(["JOB", "GROUP", "STATE", "NODES", "WORKERS", "TIME LEFT", "REASON"], rows)
    for group in (group for group in one["groups"] if group["size"]):
        note = f"; {group['note']}" if group["note"] else ""
        click.echo(f"group {group['group']} is to have {group['size']}{note}")


def _row(one: dict[str, Any]) -> list[str]:
    left = None if one["seconds_left"] is None else text.duration(one["seconds_left"])
    state = _CUT_SHORT.get(one["exit_status"], "ended") if one["state"] == "ended" else one["state"]
    cells = (one["job"], state, one["nodes"], one["workers"], one["mode"], left)
    return ["-" if cell is None else str(cell) for cell in cells]


def _show_one(found: "ClusterStatus") -> None:
    from daskslurm.report import dashboard
    from daskslurm.report.ready import directions
    from daskslurm.report.usage import usage_rows

    one = _describe(found)
    job, state, nodes, workers, mode, left = _row(one)
    limit = one["memory_limit"]
    rows = {
        "name": one["name"],
        "part of": one["part_of"] and f"the cluster of job {one['part_of']}",
        "nodes": nodes,
        "lost": text.hosts(one["lost_nodes"] or ()) or None,
        "workers": workers,
        "mode": mode,
        "time left": left,
        "transport": one["transport"],
        "memory": f"{text.size(one['memory_used'])} of {text.size(limit)}" if limit else None,
        "restarts": one["restarts"],
        **dict(usage_rows(one["usage"]) if one["usage"] else ()),
        "exit": one["exit_status"],
        "logs": one["run_directory"] and text.path(one["run_directory"]),
        "scheduler": one["scheduler_address"],
    }
    click.echo(f"job {job}: {state}" + (f", {one['detail']}" if one["detail"] else ""))
    for label, value in rows.items():
        if value not in (None, "-"):
            click.echo(f"  {label:<10} {value}")
    if found.ready and one["state"] != "killed":
        template = dashboard.template() or found.ready.link_template
        click.echo("\n".join(directions(found.ready, job, token=True, template=template)))
    _show_jobs(one)
