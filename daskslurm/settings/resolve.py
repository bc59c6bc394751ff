"""Merge flags, variables and config files into one checked `Settings`."""

import dataclasses
import os
import reprlib
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from daskslurm import text
from daskslurm.errors import Mistakes, UsageError
from daskslurm.settings import dask_names, kinds, limits, other_names, sources
from daskslurm.settings.options import CLIENT_PRELOAD_KEYS, OPTIONS, Settings, key
from daskslurm.settings.other_names import as_keyword
from daskslurm.settings.sources import Source

_PRE_SPAWN = "distributed.nanny.pre-spawn-environ."
_BRIEF = reprlib.Repr()
_BRIEF.maxstring, _BRIEF.maxlevel = 80, 2
_TLS_FILES = ("ca-file", "scheduler.cert", "worker.cert", "client.cert")


def resolve(
    given: Mapping[str, Any], environ: Mapping[str, str] = os.environ, origin: str = "the command line"
) -> Settings:
    """Return the settings. `given` overrides variables, then the preset, `--config`, Dask's files and the defaults."""
    below, above, dask_config = _sources(given, environ, origin)
    if name := _merge(below + above).get("preset"):
        below += _preset(name, below)[1]
    settings = Settings(**_merge(below + above))
    _check_sizes(settings)
    return _reconcile(_corrected(settings, dask_config), dask_config | settings.set)


def preset(name: str, config: str | None) -> tuple[str, dict[str, Any]]:
    """Return a preset's name as its file spells it, and the values that it sets."""
    label, found = _preset(name, _sources({"config": config}, os.environ, "--config")[0])
    return label, _merge(found)


def _sources(
    given: Mapping[str, Any], environ: Mapping[str, str], origin: str
) -> tuple[list[Source], list[Source], dict[str, Any]]:
    """Return the sources that a preset overrides, those that override it, and the config that Dask reads itself."""
    files = list(sources.dask_files(environ))
    above = [*sources.variables(environ), Source(origin, given, {})]
    explicit: list[Source] = []
    if path := _merge(files + above).get("config"):
        place = Path(os.path.expandvars(path))
        explicit = [_explicit_file(sources.read_file(file), above) for file in sources.files_at(place)]
        if awkward := [section for file in explicit for section in file.beyond_json]:
            if environ.get("DASK_CONFIG", str(place)) != str(place):
                cause = f"{awkward[0]} in {text.path(place)} holds a date or a key that is no text"
                raise UsageError(cause, "put it in quotes, or unset DASK_CONFIG")
            explicit.append(Source(text.path(place), {"env": {"DASK_CONFIG": str(place)}}, {}))
    return files + explicit, above, {key: value for source in files + above for key, value in source.dasks.items()}


def _corrected(settings: Settings, dask_config: Mapping[str, Any]) -> Settings:
    given = set(map(sources.canonical, settings.set))
    strongest = {sources.canonical(name): value for name, value in dask_config.items()}
    stored = dask_names.corrections({name: value for name, value in strongest.items() if name not in given})
    return dataclasses.replace(
        settings,
        set=stored | settings.set | dask_names.corrections(settings.set),
        scheduler_set=settings.scheduler_set | dask_names.corrections(settings.scheduler_set),
        worker_set=settings.worker_set | dask_names.corrections(settings.worker_set),
    )


def _check_sizes(settings: Settings) -> None:
    for name, option in OPTIONS.items():
        if option.kind in (kinds.CONFIG, kinds.VARIABLES):
            for entry, value in getattr(settings, name).items():
                if not limits.fits_a_variable(entry + (value if option.kind is kinds.VARIABLES else repr(value))):
                    cause = f"the value of {entry[:80]} in {key(name)} is over {limits.MOST_OPTION_BYTES:,} bytes"
                    raise UsageError(cause, "put it in a file, and pass the file's name")


def _explicit_file(file: Source, stronger: list[Source]) -> Source:
    """Move Dask's keys of a `--config` file into `set`, where possible, since Dask will not read that file."""
    _check_dasks_keys(file)
    beaten = {key for source in stronger for key in source.dasks}
    kept = {key: value for key, value in file.dasks.items() if sources.canonical(key) not in beaten}
    kept = {key: value for key, value in kept.items() if key.partition(".")[0] not in file.beyond_json}
    combined = _parse(Source(file.name, {"set": kept}, kept))["set"] | _parse(file).get("set", {})
    ours = {name: value for name, value in file.ours.items() if as_keyword(name) != "set"}
    return Source(file.name, ours | {"set": combined}, kept, file.beyond_json)


def _check_dasks_keys(file: Source) -> None:
    """Warn of likely mistakes, since Dask takes any key. Raise only if every key is a misplaced one of ours."""
    misplaced = [name for name in file.dasks if as_keyword(name) in OPTIONS and as_keyword(name) != "scheduler_file"]
    mistakes = [
        UsageError(f"{name!r} in {file.name} is at the top level", "put it under `daskslurm:`") for name in misplaced
    ]
    if mistakes and not file.ours and len(misplaced) == len(file.dasks):
        raise mistakes[0]
    for name in file.dasks:
        try:
            dask_names.check_key(name)
        except ValueError as error:
            mistakes.append(UsageError(f"{file.name}: {error}"))
    for mistake in mistakes:
        print(f"daskslurm: warning: {mistake}", file=sys.stderr)


def _preset(name: str, files: list[Source]) -> tuple[str, list[Source]]:
    known: dict[str, list[Source]] = {}
    labels = {}
    for file in files:
        presets = file.ours.get("presets") or {}
        if not isinstance(presets, dict) or not all(isinstance(one, dict) for one in presets.values()):
            raise UsageError(f"`presets` in {file.name} is malformed", "give each name `key: value` lines")
        for label, values in presets.items():
            normalized = key(as_keyword(label))
            labels[normalized] = str(label)
            known.setdefault(normalized, []).append(Source(f"preset {label} in {file.name}", values, {}))
    wanted = key(as_keyword(name))
    if wanted not in known:
        fix = f"the nearest is {text.nearest(name, known)!r}" if known else "define it under daskslurm.presets"
        raise UsageError(f"unknown preset {name!r}", fix)
    return labels[wanted], known[wanted]


def _parse(source: Source) -> dict[str, Any]:
    mistakes = Mistakes()
    values = parse(source, mistakes)
    mistakes.raise_if_any()
    return values


def parse(source: Source, mistakes: Mistakes) -> dict[str, Any]:
    """Return the source's values by option, and add an error to `mistakes` for each that is wrong."""
    values = {}
    for spelling, value in source.ours.items():
        name = as_keyword(spelling)
        if name == "presets":
            continue
        if name not in OPTIONS:
            fix = other_names.equivalent(name) or f"the nearest is {text.nearest(key(name), map(key, OPTIONS))!r}"
            mistakes.append(UsageError(f"unknown setting {spelling!r} from {source.name}", fix))
            continue
        if value is None:
            continue
        try:
            limits.check_shape(value)
            values[name] = OPTIONS[name].kind.parse(value)
            dask_names.check(name, values[name], as_dask_reads_it=source.dasks)
        except ValueError as error:
            shown = "" if OPTIONS[name].kind in kinds.MAY_BE_SECRET else f" {_BRIEF.repr(value)}"
            mistakes.append(UsageError(f"bad value{shown} for {key(name)} from {source.name}", str(error)))
    return values


def _merge(weakest_first: list[Source]) -> dict[str, Any]:
    """Merge the sources. Lists and mappings add up, so that one more flag does not drop what a site has set."""
    merged: dict[str, Any] = {}
    for source in weakest_first:
        for name, value in _parse(source).items():
            if name in merged and OPTIONS[name].kind.repeats:
                value = merged[name] | value if isinstance(value, dict) else merged[name] + value
            merged[name] = value
    return merged


def _check_scaling(settings: Settings) -> None:
    if settings.local and (settings.scheduler == "here" or settings.join or settings.adapt):
        raise UsageError("a local cluster has no other jobs", "leave out local; scheduler here runs on this host too")
    if settings.workers_per_node == 0 and (settings.outside_slurm or settings.join):
        cause = "workers-per-node is 0, so there would be no worker anywhere"
        raise UsageError(cause, "use 0 only for a first job that others will join")


def _reconcile(settings: Settings, dask_config: Mapping[str, Any]) -> Settings:
    """Check the settings against each other, and adopt the keys of Dask's config that we must apply ourselves."""
    config = {sources.canonical(name): value for name, value in dask_config.items()}
    if settings.mode == "nvlink" and settings.device in ("cpu", "gpu-plain"):
        cause = f"mode nvlink needs dask-cuda's GPU workers, but device is {settings.device}"
        raise UsageError(cause, "use --mode tcp or --device auto")
    _check_scaling(settings)
    if settings.requeue is False and settings.max_requeues:
        raise UsageError("requeue is false, so max-requeues could have no effect", "leave out one of them")
    if settings.security == "tls":
        if settings.mode not in ("auto", "tcp"):
            cause = f"security tls cannot be used in mode {settings.mode}: UCX would ignore it"
            raise UsageError(cause, "use --mode tcp, or --security auth")
        for name in (f"distributed.comm.tls.{file}" for file in _TLS_FILES):
            if not os.access(str(config.get(name) or ""), os.R_OK):
                cause = f"security tls needs {name} in Dask's config to name a readable file"
                raise UsageError(cause, "make a certificate as docs/security.md shows, or use --security auth")
    # A nanny would set these after the worker's libraries have loaded, which is too late.
    early = {
        name[len(_PRE_SPAWN) :].upper(): str(value)
        for name, value in {**dask_config, **settings.worker_set}.items()
        if sources.canonical(name).startswith(_PRE_SPAWN) and value is not None
    }
    spill = config.get("temporary-directory")
    # With security none the plan may add a preload to the command's clients, and must keep these.
    preloads = {name: config[name] for name in CLIENT_PRELOAD_KEYS if name in config and settings.security == "none"}
    return dataclasses.replace(
        settings,
        set=settings.set | preloads,
        worker_env={name: early[name] for name in early if name not in settings.env} | settings.worker_env,
        local_directory=settings.local_directory or (kinds.PATH.parse(str(spill)) if spill else None),
    )
