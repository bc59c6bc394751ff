import subprocess
import sys

import dask
import pytest

from daskslurm.errors import Mistakes, UsageError
from daskslurm.process import environment
from daskslurm.settings import kinds, other_names, sources
from daskslurm.settings.resolve import resolve
from daskslurm.slurm.script import directives

pytestmark = pytest.mark.usefixtures("home")


def from_file(tmp_path, content, given=None, environ=None):
    path = tmp_path / "my.yaml"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return resolve({"config": str(path), **(given or {})}, environ or {})


@pytest.mark.parametrize(
    ("name", "spellings", "value"),
    [
        ("dry_run", [True, "true", "True", "yes", 1, "ON"], True),
        ("dry_run", [False, "False", 0, "no", "off"], False),
        ("fabric_check", [True, "true", "True", "1", "on", "WARN"], "warn"),
        ("fabric_check", [False, "False", 0, "no", "Off"], "off"),
        ("memory_limit", ["4G", "4GB", "4 gb", 4e9, "4e9", 4000000000], 4 * 10**9),
        ("memory_limit", ["4GiB", "4 GiB", "4096Mi"], 4 * 2**30),
        ("memory_limit", [0, "0", "none"], 0),
        ("memory_limit", [0.25, "0.25"], 0.25),
        ("mem", ["12GiB", "12 GiB", "12.0G", 12 * 2**30], "12288M"),
        ("mem", ["12G", "12g"], "12G"),
        ("start_timeout", [90, "90", "90s", "1.5m", "90 seconds", "0:01:30"], 90),
        ("start_timeout", ["1:30:00", "1.5h"], 5400),
        ("idle_timeout", ["none", False, 0, "0s"], None),
        ("rmm_pool_size", [0, "0", "0GB"], 0),
        ("rmm_pool_size", [0.5, "0.5"], 0.5),
        ("mode", ["IB", " ib "], "ib"),
    ],
)
def test_spellings(name, spellings, value):
    for spelling in spellings:
        assert getattr(resolve({name: spelling}, {}), name) == value
        assert getattr(resolve({}, {f"DASK_DASKSLURM__{name.upper()}": str(spelling)}), name) == value


@pytest.mark.parametrize(
    ("content", "parts"),
    [
        ("daskslurm: {moed: ib}", ["'moed'", "my.yaml", "nearest is 'mode'"]),
        ("daskslurm: {mode: nvlnk}", ["mode", "my.yaml", "nearest is 'nvlink'"]),
        ("daskslurm: {workers-per-node: true}", ["workers-per-node", "whole number"]),
        ("daskslurm: {workers-per-node: 2.5}", ["whole number"]),
        ("daskslurm: {memory-limit: 4}", ["with its unit"]),
        ("daskslurm: {rmm-pool-size: 70}", ["fraction"]),
        ("daskslurm: {start-timeout: '1:30'}", ["1:30:00"]),
        ("daskslurm: {start-timeout: .inf}", ["duration"]),
        ("daskslurm: {requeue: no, max-requeues: 2}", ["requeue is false"]),
        ("daskslurm: {worker-option: {interface: ib0}}", ["use --interface"]),
        ("daskslurm: {set: {distributed.worker.memroy.target: 0.5}}", ["is 'distributed.worker.memory.target'"]),
        ("distributed: {worker: {memory: {target: 75%}}}", ["distributed.worker.memory.target", "a fraction"]),
        ("daskslurm: {walltime: '1:00:00'}", ["its equivalent here is time"]),
        ('daskslurm: {python: "apptainer exec \'x"}', ["close its quotes"]),
        ("daskslurm: {preset: gup, presets: {gpu: {}}}", ["nearest is 'gpu'"]),
        ("daskslurm: {presets: {gpu: {mdoe: ib}}, preset: gpu}", ["preset gpu in", "nearest is 'mode'"]),
        ("daskslurm: {security: tls, mode: ib}", ["UCX would ignore it"]),
        ("daskslurm: {security: tls}", ["distributed.comm.tls.ca-file"]),
        ("dask-slurm: {mode: ib}", ["under `daskslurm:`"]),
        ("mode: ib", ["under `daskslurm:`"]),
        ("daskslurm: [ib]", ["not a mapping"]),
        ("daskslurm:\n\tmode: ib", ["line 2", "not valid YAML"]),
        (b"daskslurm: {job-name: \xe9}", ["UTF-8"]),
    ],
)
def test_a_bad_setting_gets_one_line(tmp_path, content, parts):
    with pytest.raises(UsageError) as raised:
        from_file(tmp_path, content)
    assert raised.value.status == 2 and "\n" not in str(raised.value)
    assert all(part in str(raised.value) for part in parts), raised.value


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_files_as_editors_save_them(tmp_path, encoding):
    content = "daskslurm:\r\n  fabric_check: off\r\n  Start-Timeout: 1:30:00\r\n  mode: TCP\r\n"
    settings = from_file(tmp_path, content.encode(encoding))
    assert (settings.fabric_check, settings.start_timeout, settings.mode) == ("off", 5400, "tcp")


@pytest.mark.parametrize("place", ["{%s}", "{preset: 007, presets: {007: {%s}}}"])
@pytest.mark.parametrize(
    ("line", "directive"),
    [
        *(
            (f"account: {word}", f"--account={word}")
            for word in ("0123", "0x1F", "1_000", "1.10", "1e3", "no", "12:30")
        ),
        *((f"time: {word}", f"--time={word}") for word in ("1:30:00", "30", "10:00", "01:00:00", "2-00:00")),
        ("reservation: 2026-01-05", "--reservation=2026-01-05"),
        ("nodes: 010", "--nodes=010"),
        ("mem: 0100", "--mem=0100"),
        ("qos: on", "--qos=on"),
        ("requeue: false", "--no-requeue"),
        ("exclusive: yes", "--exclusive"),
    ],
)
def test_a_value_for_slurm_arrives_as_it_was_written(tmp_path, place, line, directive):
    assert directives(from_file(tmp_path, f"daskslurm: {place % line}")) == [directive]


def test_variables_and_ranges_are_text_and_dasks_values_keep_their_types(tmp_path):
    content = "daskslurm: {env: {NO: yes, A: 0123, V: 3.10}, adapt: 1:16, set: {a.b: 0.5}, worker-option: {x: true}}"
    settings = from_file(tmp_path, content)
    assert settings.env == {"NO": "yes", "A": "0123", "V": "3.10"} and settings.adapt == ("1:16",)
    assert (settings.set, settings.worker_option) == ({"a.b": 0.5}, {"x": True})


def test_precedence(tmp_path):
    names = ["min-nodes", "max-requeues", "workers-per-node", "threads-per-worker", "grace"]

    def mapping(value, count):
        return ", ".join(f"{name}: {value}" for name in names[:count]) + f", env: {{V{value}: x, LAST: {value}}}"

    (tmp_path / ".config/dask").mkdir(parents=True)
    (tmp_path / ".config/dask/site.yaml").write_text(
        f"daskslurm: {{{mapping(5, 5)}, presets: {{p: {{{mapping(3, 3)}}}}}}}"
    )
    environ = {"DASK_DASKSLURM__MIN_NODES": "2", "DASK_DASKSLURM__MAX_REQUEUES": "2", "DASK_DASKSLURM__PRESET": "p"}
    settings = from_file(tmp_path, f"daskslurm: {{{mapping(4, 4)}}}", {"min_nodes": "1"}, environ)
    assert [getattr(settings, name.replace("-", "_")) for name in names] == [1, 2, 3, 4, 5]
    assert settings.env == {"V5": "x", "V4": "x", "V3": "x", "LAST": "3"}


def test_dasks_own_keys_in_a_config_file_yield_to_variables(tmp_path):
    settings = from_file(tmp_path, "array: {chunk-size: 1MB, other: 2}", environ={"DASK_ARRAY__CHUNK_SIZE": "9MB"})
    assert settings.set == {"array.other": 2}


def test_the_files_that_we_read_are_those_that_dask_reads(tmp_path, monkeypatch):
    for name in ("root/b.yml", "root/a.json", "root/skipped.txt", ".config/dask/c.yaml", "extra"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f'{{"file": "{name}"}}')
    environ = {"DASK_ROOT_CONFIG": str(tmp_path / "root"), "DASK_CONFIG": str(tmp_path / "extra")}
    for name, value in environ.items():
        monkeypatch.setenv(name, value)
    theirs = list(dask.config.collect_yaml(dask.config._get_paths()))
    assert [source.dasks for source in sources.dask_files(environ)] == theirs and len(theirs) == 4


@pytest.mark.parametrize("typed", ["'quoted'", "a=b", "$(id)", "007", "1_000", "1,2", " 1", "[unclosed", "{a,b}", ""])
def test_text_that_is_no_literal_stays_as_typed(typed):
    assert kinds.CONFIG.parse([f"key={typed}"]) == {"key": typed}


def bomb(shape, first="[x]"):
    return f"a0: &a0 {first}\n" + "".join(
        f"a{n}: &a{n} {shape % ', '.join([f'*a{n - 1}'] * 9)}\n" for n in range(1, 30)
    )


BEYOND = {
    "cycle": ("daskslurm: &me {set: {a: *me}}", "inside what it names"),
    "cycle in a list": ("a: &me [*me]", "inside what it names"),
    "bomb": (bomb("[%s]"), "over 100,000 values"),
    "bomb of merges": (bomb("{<<: [%s]}", "{k: v}"), "over 100,000 values"),
    "long aliases": (f"a: &a {'x' * 10**6}\nb: [*a, *a, *a, *a, *a]", "4 MiB"),
    "deep": ("a: " + "[" * 51 + "]" * 51, "nested over 50 deep"),
    "endlessly deep": ("a: " + "[" * 10**6, "nest"),
    "deep by aliases": ("a0: &a0 []\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(60)), "50 deep"),
    "large": ("#" * 2**23, "is over 4 MiB"),
    "long value": (f"my: {{key: {'x' * 140_000}}}", "my.key in set is over 130,000 bytes"),
    "long variable": (f"daskslurm: {{env: {{A: {'x' * 140_000}}}}}", "A in env is over 130,000 bytes"),
}


@pytest.mark.parametrize(("content", "cause"), BEYOND.values(), ids=BEYOND)
def test_a_file_beyond_the_limits_is_refused_in_one_short_line(tmp_path, content, cause):
    with pytest.raises(UsageError, match=cause) as raised:
        from_file(tmp_path, content)
    assert len(str(raised.value)) < 400


def test_values_beyond_the_limits_are_refused_from_flags_variables_and_python():
    cycle, deep = {}, "[" * 5000 + "]" * 5000
    cycle["me"] = cycle
    for given, environ in [({"set": cycle}, {}), ({"set": [f"a={deep}"]}, {}), ({}, {"DASK_MY__KEY": deep})]:
        with pytest.raises(UsageError, match="at most 50 deep"):
            resolve(given, environ)
    with pytest.raises(UsageError, match="is over 4 MiB"):
        resolve({"config": "/dev/zero"}, {})


def test_ordinary_aliases_work(tmp_path):
    content = "daskslurm: {preset: b, presets: {a: &a {mode: tcp, env: &e {A: b}}, b: {<<: *a, worker-env: *e}}}"
    settings = from_file(tmp_path, content)
    assert (settings.mode, settings.worker_env) == ("tcp", {"A": "b"})


def test_large_config_reaches_dask_whole_in_variables_that_linux_takes():
    config = {"my.long-text": "é'" * 30_000, "my.list": ["y" * 120_000], "my.Case": "1"}
    variables = environment.config_variables(config)
    assert all(len(f"{name}={value}".encode()) < 2**17 for name, value in variables.items())
    read = dask.config.collect_env(variables)
    assert {key: dask.config.get(key, config=read) for key in config} == config


def test_a_config_file_may_hold_what_dask_ignores(tmp_path, capsys):
    settings = from_file(tmp_path, "scheduler-file: x\ngpus: 2\ndistributed: {worker: {memroy: {target: 0.5}}}")
    assert settings.set == {"scheduler-file": "x", "gpus": 2, "distributed.worker.memroy.target": 0.5}
    top_level, misspelt = capsys.readouterr().err.splitlines()
    assert "'gpus' in" in top_level and "nearest is 'distributed.worker.memory.target'" in misspelt


@pytest.mark.parametrize(("typed", "value"), [("0.75", 0.75), (" .75", 0.75), ("False", False)])
def test_a_quoted_number_is_the_number(tmp_path, typed, value):
    key, content = "distributed.worker.memory.target", f"distributed: {{worker: {{memory: {{target: '{typed}'}}}}}}"
    assert from_file(tmp_path, content).set[key] == value
    assert resolve({}, {"DASK_CONFIG": str(tmp_path / "my.yaml")}).set == {key: value}
    assert resolve({"worker_set": {key: typed}}, {}).worker_set == {key: value}
    assert (
        resolve({}, {"DASK_CONFIG": str(tmp_path / "my.yaml"), "DASK_DISTRIBUTED__WORKER__MEMORY__TARGET": "0.5"}).set
        == {}
    )


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("--comment demo", ["--comment=demo"]),
        ("--comment=two words", ["--comment=two words"]),
        ("--comment 'two words'", ["--comment=two words"]),
        ("--bb=capacity=1G access=striped", ["--bb=capacity=1G access=striped"]),
        ("--mail-user=o'brien@example.org", ["--mail-user=o'brien@example.org"]),
        ("--output=o.%j --error=e.%j  # it's both", ["--output=o.%j", "--error=e.%j"]),
        ("-J '#1' # it's the first", ["-J#1"]),
        ("#SBATCH -p gpu --hold  # why", ["-pgpu", "--hold"]),
    ],
)
def test_a_directive_as_people_write_it(line, words):
    assert list(resolve({"sbatch_arg": [line]}, {}).sbatch_arg) == words


def test_dask_jobqueues_keywords():
    settings = resolve(
        other_names.from_jobqueue({"cores": 4, "memory": "1GB", "queue": "q", "job_cpu": 8}, Mistakes()), {}
    )
    assert (settings.cpus_per_task, settings.mem, settings.partition) == ("8", "954M", "q")
    other_names.from_jobqueue({"queue": "a", "partition": "b"}, mistakes := Mistakes())
    assert [one.cause for one in mistakes] == ["queue and partition are the same option"]


def test_config_takes_a_directory_and_any_value_as_dask_does(tmp_path):
    (place := tmp_path / "conf").mkdir()
    (place / "a.yaml").write_text("one: {x: 1, y: 1}")
    (place / "b.yml").write_text("one: {y: 2}\nmy: {day: 2024-01-01}")
    settings = resolve({"config": str(place)}, {})
    in_a_role = dask.config.collect([settings.env["DASK_CONFIG"]], environment.config_variables(settings.set))
    in_a_role.pop("internal_inherit_config", None)
    assert in_a_role == dask.config.collect([str(place)], {})


@pytest.mark.parametrize("number", ["2", "2.5 ", "2e3"])
def test_sizes_and_durations_mean_what_they_do_in_dask(number):
    for unit in ("M", "MB", "MiB", "g", "Gi", "GB", "GiB", "TB", "TiB", "PB"):
        assert kinds.SIZE.parse(number + unit) == dask.utils.parse_bytes(number + unit)
    for unit in ("", "ms", "s", "seconds", "m", "minute", "h", "hours", "d", "day"):
        assert kinds.DURATION.parse(number + unit) == pytest.approx(dask.utils.parse_timedelta(number + unit))


def test_resolving_settings_does_not_import_dask():
    """It would add half to the start of every launcher, and of every task under a bare srun."""
    given = {"start_timeout": "10m", "memory_limit": "4GB", "set": ["distributed.worker.memory.target=0.5"]}
    code = f"import sys, daskslurm.settings.resolve as r; r.resolve({given}); sys.exit('dask' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True, timeout=60)
