"""Rules that real centres have, as profiles of the lab. Each is named for its rule."""

import re
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, fields

from tests.lab.hosts import wait_until

_FILTER = """
local function refuse(why) slurm.log_error(why); return slurm.ERROR end
function slurm_cli_setup_defaults(options, early) return slurm.SUCCESS end
function slurm_cli_post_submit(offset, job, step) return slurm.SUCCESS end
function slurm_cli_pre_submit(options, offset)
%s
    return slurm.SUCCESS
end
"""


@dataclass(frozen=True)
class Site:
    conf: dict = field(default_factory=dict)  # keys of slurm.conf; None removes one
    node: str = ""  # more for the nodes' line
    cli_filter: str = ""  # Lua that sees the options of every sbatch, salloc and srun
    variables: dict = field(default_factory=dict)  # of the user's login shell
    memory_mounts: tuple = ()  # on every node

    def __or__(self, other):
        mine, theirs = ([getattr(site, one.name) for one in fields(Site)] for site in (self, other))
        return Site(*(a | b if isinstance(a, dict) else a + b for a, b in zip(mine, theirs, strict=True)))


SITES = {
    "mem-is-refused": Site(cli_filter='if options["mem"] then return refuse("do not use --mem") end\n'),
    "little-memory-by-default": Site({"DefMemPerCPU": None, "DefMemPerNode": 1024}),
    "new-jobs-need-an-account": Site(
        cli_filter="""
        local step = options["type"] == "srun" and os.getenv("SLURM_JOB_ID") and os.getenv("SLURM_JOB_PARTITION")
        if not step and not options["account"] then return refuse("a new job needs --account") end
        """,
        variables={"SBATCH_ACCOUNT": "project"},
    ),
    "clean-environment": Site(variables={"SBATCH_EXPORT": "NONE"}),
    "private-nodes": Site({"PrivateData": "nodes"}),
    "impatient-clients": Site({"MessageTimeout": 2}),
    "no-disk": Site(memory_mounts=("/tmp",)),
    "two-threads-a-core": Site(node=" Sockets=1 CoresPerSocket=2 ThreadsPerCore=2"),
    "memory-is-not-tracked": Site({"SelectTypeParameters": "CR_CPU", "DefMemPerCPU": None}),
    "one-oom-kills-the-step": Site({"TaskPluginParam": "OOMKillStep"}),
    "nodes-boot-on-demand": Site({"PrologSlurmctld": "{lab}/etc/boot"}),
}


@contextmanager
def at(lab, site):
    """The lab forgets its jobs on the way in and out."""
    before = conf = lab.conf.read_text()
    for key, value in (site.conf | ({"CliFilterPlugins": "lua"} if site.cli_filter else {})).items():
        conf = re.sub(rf"^{key}=.*\n", "", conf, flags=re.MULTILINE)
        conf += "" if value is None else f"{key}={value}\n".format(lab=lab.directory)
    conf = re.sub(r"^NodeName=.*", lambda line: line[0] + site.node, conf, flags=re.MULTILINE)
    lab.conf.with_name("cli_filter.lua").write_text(_FILTER % site.cli_filter)
    boot = lab.conf.with_name("boot")  # jobs are CONFIGURING for as long as it runs
    boot.write_text(f"#!/bin/sh\nwhile [ -e {boot}ing ]; do sleep 0.1; done\n")
    boot.chmod(0o755)

    def configure(text):
        lab.conf.write_text(text)
        lab.restart()

    with ExitStack() as undo:
        if conf != before:
            undo.callback(configure, before)
            configure(conf)
        for node in lab.nodes:
            for point in site.memory_mounts:
                node.root("mount", "-t", "tmpfs", "tmpfs", point)
                undo.callback(node.root, "umount", "--lazy", point)
        yield


@contextmanager
def frozen_controller(lab):
    """It takes connections and answers none, as one does that is overloaded."""
    pid = wait_until(lambda: (lab.directory / "state/slurmctld.pid").read_text().strip(), "the controller's pid")
    lab.login.root("kill", "-STOP", pid)
    try:
        yield
    finally:
        lab.login.root("kill", "-CONT", pid)
