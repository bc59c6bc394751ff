"""The one declaration of every option, from which flags, config keys and the table of settings are made."""

import dataclasses
from dataclasses import dataclass
from typing import Any

from daskslurm.settings import kinds
from daskslurm.settings.kinds import Kind

CLIENT_PRELOAD_KEYS = ("distributed.client.preload", "distributed.client.preload-argv")
_SWITCH = kinds.choice("on", "off", true="on", false="off")


@dataclass(frozen=True)
class Option:
    kind: Kind
    help: str
    shown_default: str = ""
    verb: str = "up"  # `submit` takes those of `up` too
    short: str = ""
    directive: bool = False  # passed to sbatch under the same name


def _option(default: Any, kind: Kind, help: str, shown: str = "", **rest: Any) -> Any:
    metadata = {"option": Option(kind, help, shown or (default if isinstance(default, str) else ""), **rest)}
    if default == {}:
        return dataclasses.field(default_factory=dict, metadata=metadata)
    return dataclasses.field(default=default, metadata=metadata)


def _directive(kind: Kind, help: str, short: str = "") -> Any:
    return _option(None, kind, help, verb="submit", short=short, directive=True)


@dataclass(frozen=True)
class Settings:
    name: str | None = _option(None, kinds.NAME, "A name for the cluster, which every verb takes in place of JOB.")
    mode: str = _option("auto", kinds.choice("auto", "tcp", "ucx", "nvlink", "ib"), "How workers talk.")
    device: str = _option(
        "auto",
        kinds.choice("auto", "cpu", "gpu", "gpu-plain"),
        "Kind of worker: gpu is dask-cuda's, and gpu-plain an ordinary one per GPU; auto is gpu if the job has any.",
    )
    workers_per_node: int | None = _option(
        None,
        kinds.whole(0),
        "Workers on each node; with 0, the first job holds only the scheduler and the command.",
        "from its share",
    )
    threads_per_worker: int | None = _option(None, kinds.whole(1), "Threads of a worker.", "from its share")
    memory_limit: float | None = _option(
        None, kinds.MEMORY_LIMIT, "Memory of a worker; 0 is no limit.", "from its share"
    )
    rmm_pool_size: float | None = _option(
        None, kinds.SHARE, "RMM pool of a GPU worker; 0 is no pool anywhere.", "0.7 in UCX modes, else 0"
    )
    device_memory_limit: float = _option(
        0.8, kinds.SHARE, "GPU memory in use at which a worker spills; 0 is never.", "0.8"
    )
    ucx_prefix: str | None = _option(
        None, kinds.PATH, "Where UCX is installed.", "one with verbs on PATH, else the wheel's"
    )
    interface: str | None = _option(
        None, kinds.TEXT, "Network for workers: a name, a glob or a CIDR.", "the fastest that all nodes reach"
    )
    public_interface: str | None = _option(
        None, kinds.TEXT, "Network for clients outside the job: a name, a glob or a CIDR.", "that of the host name"
    )
    scheduler_file: str | None = _option(
        None, kinds.PATH, "Where to publish the address.", "$DASKSLURM_HOME/CLUSTER/JOB/scheduler.json"
    )
    local_directory: str | None = _option(
        None, kinds.PATH, "Where to make the private spill directory.", "node-local disk"
    )
    start_timeout: float = _option(300, kinds.TIMEOUT, "Fail if not ready by then.", "5m")
    idle_timeout: float | None = _option(
        None, kinds.TIMEOUT_OR_NONE, "Without a command, stop after this long with no task.", "none"
    )
    node_timeout: float = _option(30, kinds.TIMEOUT, "A node that is silent this long is lost.", "30s")
    min_nodes: int | None = _option(None, kinds.whole(1), "Go on while this many nodes work.", "all")
    grace: float = _option(
        120, kinds.DURATION, "Warn the command this long before the time limit; at most half the job.", "2m"
    )
    max_requeues: int = _option(0, kinds.whole(0), "Requeue this often when the command exits 99.", "0")
    join: str | None = _option(None, kinds.JOB, "Add this allocation's nodes to that cluster, as workers.")
    adapt: tuple[str, ...] = _option((), kinds.RANGES, "Follow the work with this many nodes, in further jobs.")
    idle_after: float = _option(120, kinds.DURATION, "With --adapt, keep an idle job this long.", "2m")
    scheduler: str = _option(
        "job", kinds.choice("job", "here"), "Where the scheduler runs; with here, jobs hold only workers."
    )
    preload: tuple[str, ...] = _option(
        (), kinds.MODULES, "Module or .py file that each worker loads as it starts, calling its dask_setup."
    )
    python: str | None = _option(
        None, kinds.COMMAND_LINE, "What starts Python on the nodes, such as `apptainer exec x.sif python`.", "this one"
    )
    start_method: str = _option("forkserver", kinds.choice("forkserver", "spawn"), "How workers are started.")
    tuning: str = _option("on", _SWITCH, "Workers reuse the memory that they free, and get tasks without delay.")
    import_cache: str = _option("on", _SWITCH, "Read installed modules from one file that earlier jobs have filled.")
    security: str = _option("auth", kinds.choice("auth", "tls", "none"), "How other accounts are kept out.")
    fabric_check: str = _option(
        "warn",
        kinds.choice("off", "warn", "fail", true="warn", false="off"),
        "What to do when network error counters rise.",
    )
    set: dict[str, Any] = _option({}, kinds.CONFIG, "Dask config for the scheduler, workers and command.")
    scheduler_set: dict[str, Any] = _option({}, kinds.CONFIG, "Dask config for the scheduler.")
    worker_set: dict[str, Any] = _option({}, kinds.CONFIG, "Dask config for workers.")
    env: dict[str, str] = _option({}, kinds.VARIABLES, "Variable for the scheduler, workers and command.")
    scheduler_env: dict[str, str] = _option({}, kinds.VARIABLES, "Variable for the scheduler.")
    worker_env: dict[str, str] = _option({}, kinds.VARIABLES, "Variable for workers.")
    scheduler_option: dict[str, Any] = _option({}, kinds.KEYWORDS, "Keyword of Dask's Scheduler.")
    worker_option: dict[str, Any] = _option({}, kinds.KEYWORDS, "Keyword of Nanny, Worker or CUDAWorker.")
    srun_arg: tuple[str, ...] = _option((), kinds.ARGUMENTS, "Argument for the srun that starts the nodes.")
    config: str | None = _option(None, kinds.PATH, "A Dask config file, with our keys under `daskslurm:`.")
    preset: str | None = _option(None, kinds.TEXT, "A group of settings under `daskslurm.presets`.")
    local: bool = _option(False, kinds.BOOLEAN, "Use this machine only, without Slurm.")
    dry_run: bool = _option(False, kinds.BOOLEAN, "Print the plan and each role's settings; start nothing.")

    nodes: str | None = _directive(kinds.TEXT, "Number of nodes.", "-N")
    time: str | None = _directive(kinds.SLURM_TIME, "Time limit, in Slurm's form.", "-t")
    partition: str | None = _directive(kinds.TEXT, "Partition.", "-p")
    clusters: str | None = _directive(kinds.TEXT, "Slurm cluster to submit to, or several to choose from.", "-M")
    account: str | None = _directive(kinds.TEXT, "Account to charge.", "-A")
    qos: str | None = _directive(kinds.TEXT, "Quality of service.", "-q")
    constraint: str | None = _directive(kinds.TEXT, "Features that nodes must have.", "-C")
    job_name: str | None = _directive(kinds.TEXT, "Name of the job.", "-J")
    output: str | None = _directive(kinds.TEXT, "File for the job log.", "-o")
    error: str | None = _directive(kinds.TEXT, "File for standard error, if not the job log.", "-e")
    chdir: str | None = _directive(kinds.TEXT, "Working directory of the job.", "-D")
    requeue: bool | None = _directive(kinds.BOOLEAN, "Let Slurm requeue the job.")
    cpus_per_task: str | None = _directive(kinds.TEXT, "CPUs on each node.", "-c")
    mem: str | None = _directive(kinds.SLURM_MEMORY, "Memory on each node; 0 is all of it.")
    gpus_per_node: str | None = _directive(kinds.TEXT, "GPUs on each node.")
    exclusive: bool | None = _directive(kinds.BOOLEAN, "Take whole nodes.")
    ntasks: str | None = _directive(kinds.TEXT, "Tasks; the cluster uses the CPUs of all.", "-n")
    ntasks_per_node: str | None = _directive(kinds.TEXT, "Tasks on each node.")
    mem_per_cpu: str | None = _directive(kinds.SLURM_MEMORY, "Memory for each CPU.")
    mem_per_gpu: str | None = _directive(kinds.SLURM_MEMORY, "Memory for each GPU.")
    gres: str | None = _directive(kinds.TEXT, "Generic resources on each node, such as gpu:2.")
    gpus: str | None = _directive(kinds.TEXT, "GPUs in all.", "-G")
    gpus_per_task: str | None = _directive(kinds.TEXT, "GPUs for each task.")
    cpus_per_gpu: str | None = _directive(kinds.TEXT, "CPUs for each GPU.")
    hint: str | None = _directive(kinds.TEXT, "nomultithread gives a worker thread for each core.")
    nodelist: str | None = _directive(kinds.TEXT, "Nodes to use.", "-w")
    exclude: str | None = _directive(kinds.TEXT, "Nodes to leave out.", "-x")
    reservation: str | None = _directive(kinds.TEXT, "Reservation to run in.")
    dependency: str | None = _directive(kinds.TEXT, "Jobs to wait for.", "-d")
    signal: str | None = _directive(kinds.TEXT, "Signal ahead of the time limit, such as B:USR1@120.")
    mail_type: str | None = _directive(kinds.TEXT, "Events to send mail about.")
    mail_user: str | None = _directive(kinds.TEXT, "Where to send it.")
    sbatch_arg: tuple[str, ...] = _option((), kinds.ARGUMENTS, "Any other sbatch option.", verb="submit")
    setup: tuple[str, ...] = _option(
        (), kinds.SHELL_LINES, "Shell line to run first in the job, such as `module load ucx`.", verb="submit"
    )

    # These two are no options. Only SLURMCluster sets them, for the jobs that its cluster submits.
    shebang: str | None = None  # With one, that shell runs the setup lines, and they are not checked.
    worker_name: str | None = None

    @property
    def is_jobqueue(self) -> bool:
        """Whether SLURMCluster has made these settings, so that jobs and workers must be as dask-jobqueue's are."""
        return self.shebang is not None

    @property
    def outside_slurm(self) -> bool:
        """Whether the head runs on the host where it was started, in no job of its own."""
        return self.local or self.scheduler == "here"

    @property
    def has_workers(self) -> bool:
        """Whether the head's own nodes have workers."""
        return self.workers_per_node != 0 and self.scheduler != "here"

    @property
    def caches_imports(self) -> bool:
        return self.import_cache == "on"


OPTIONS: dict[str, Option] = {
    field.name: field.metadata["option"] for field in dataclasses.fields(Settings) if field.metadata
}


def key(name: str) -> str:
    return name.replace("_", "-")


def flag(name: str) -> str:
    return "--" + key(name)
