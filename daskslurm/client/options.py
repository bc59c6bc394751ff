"""The keywords of `Cluster`, for editors, type checkers and `help()`. A test checks them against `OPTIONS`."""

import inspect
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, TypedDict

from daskslurm.settings.options import OPTIONS

_Path = str | os.PathLike[str]
_Several = str | Sequence[str]
_Pairs = Mapping[str, Any] | _Several


class ClusterOptions(TypedDict, total=False):
    name: str | None
    mode: Literal["auto", "tcp", "ucx", "nvlink", "ib"] | None
    device: Literal["auto", "cpu", "gpu", "gpu-plain"] | None
    workers_per_node: int | None
    threads_per_worker: int | None
    memory_limit: float | str | None
    rmm_pool_size: float | str | None
    device_memory_limit: float | str | None
    ucx_prefix: _Path | None
    interface: str | None
    public_interface: str | None
    scheduler_file: _Path | None
    local_directory: _Path | None
    start_timeout: float | str | None
    idle_timeout: float | str | None
    node_timeout: float | str | None
    min_nodes: int | None
    grace: float | str | None
    max_requeues: int | None
    adapt: _Several | None
    idle_after: float | str | None
    scheduler: Literal["job", "here"] | None
    preload: _Several | None
    python: str | None
    start_method: Literal["forkserver", "spawn"] | None
    tuning: bool | str | None
    import_cache: bool | str | None
    security: Literal["auth", "tls", "none"] | None
    fabric_check: bool | str | None
    set: _Pairs | None
    scheduler_set: _Pairs | None
    worker_set: _Pairs | None
    env: _Pairs | None
    scheduler_env: _Pairs | None
    worker_env: _Pairs | None
    scheduler_option: _Pairs | None
    worker_option: _Pairs | None
    srun_arg: _Several | None
    config: _Path | None
    preset: str | None
    local: bool | None
    nodes: int | str | None
    time: str | None
    partition: str | None
    clusters: str | None
    account: int | str | None
    qos: str | None
    constraint: str | None
    job_name: str | None
    output: str | None
    error: str | None
    chdir: str | None
    requeue: bool | None
    cpus_per_task: int | str | None
    mem: float | str | None
    gpus_per_node: int | str | None
    exclusive: bool | None
    ntasks: int | str | None
    ntasks_per_node: int | str | None
    mem_per_cpu: float | str | None
    mem_per_gpu: float | str | None
    gres: str | None
    gpus: int | str | None
    gpus_per_task: int | str | None
    cpus_per_gpu: int | str | None
    hint: str | None
    nodelist: str | None
    exclude: str | None
    reservation: str | None
    dependency: str | None
    signal: str | None
    mail_type: str | None
    mail_user: str | None
    sbatch_arg: _Several | None
    setup: _Several | None

    # These are dask-jobqueue's names for some of the above.
    cores: int | str | None
    memory: float | str | None
    processes: int | None
    queue: str | None
    project: int | str | None
    walltime: str | None
    job_cpu: int | str | None
    job_mem: float | str | None
    job_extra_directives: _Several | None
    job_script_prologue: _Several | None
    scheduler_options: _Pairs | None


def show_keywords(cluster: type[Any], keywords: Iterable[str]) -> None:
    """List the keywords in the class's signature, which `help()` and Jupyter read at run time."""
    signature = inspect.signature(cluster.__init__)
    named = [one for one in signature.parameters.values() if one.kind is not one.VAR_KEYWORD]
    named += [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None) for name in keywords]
    cluster.__init__.__signature__ = signature.replace(parameters=named)


def describe_options(cluster: type[Any]) -> None:
    """List the options in the class's signature and docstring."""
    keywords = ClusterOptions.__annotations__
    show_keywords(cluster, keywords)
    lines = [f"    {name}: {OPTIONS[name].help}" for name in keywords if name in OPTIONS]
    cluster.__doc__ = "\n".join([inspect.getdoc(cluster) or "", "", "Options:", *lines])
