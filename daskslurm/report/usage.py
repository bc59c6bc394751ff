"""Describe a run's `usage`, for the job log and for `status`."""

from collections.abc import Mapping
from typing import Any

from daskslurm import text


def usage_rows(usage: Mapping[str, Any]) -> list[tuple[str, str]]:
    """Return pairs of a label and a line. Figures that the first release did not store may be absent."""
    restarts = [f"{times} x {cause}" for cause, times in (usage.get("restarts") or {}).items()]
    rows = {
        "summary": ", ".join(_summary(usage)),
        "restarted": "; ".join(text.few(restarts, 4, " causes")),
        "hint": usage["hint"],
        "would fit": " ".join(usage.get("sbatch_flags") or ()),
    }
    return [(label, line) for label, line in rows.items() if line]


def _summary(usage: Mapping[str, Any]) -> list[str]:
    parts = [f"{text.duration(usage['ready_seconds'])} to start", f"up for {text.duration(usage['served_seconds'])}"]
    if jobs := usage.get("further_jobs"):
        parts.append(f"{text.count(jobs, 'further job')}, {usage['node_seconds'] / 3600:.2f} node-hours in all")
    if usage.get("tasks") is not None:
        parts.append(f"{text.count(usage['tasks'], 'task')} run")
    if usage["cpu_use"] is not None:
        parts.append(f"CPU {usage['cpu_use']:.0%} of {text.count(usage['threads'], 'thread')}")
    if usage["gpu_use"] is not None:
        parts.append(f"GPU {usage['gpu_use']:.0%}")
    if usage["peak_worker_memory"]:
        limit = f" of {text.size(usage['worker_memory_limit'])}" if usage["worker_memory_limit"] else ""
        parts.append(f"peak worker memory {text.size(usage['peak_worker_memory'])}{limit}")
    for process in ("scheduler", "command"):
        if peak := usage.get(f"peak_{process}_memory"):
            parts.append(f"peak {process} memory {text.size(peak)}")
    if usage["spilled_bytes"] is not None:
        parts.append(f"{text.size(usage['spilled_bytes'])} spilled")
    return parts
