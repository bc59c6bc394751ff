import json
import re
import shutil
from pathlib import Path

import pytest

from daskslurm import DaskSlurmError, resume
from daskslurm.resume import lock
from daskslurm.resume.store import Store
from tests.lab.user import PROJECT


def entries(path):
    with Store.opened(path, "resume.map") as store:
        return list(store.entries())


def log(path, *records):
    with Store.opened(path, "resume.map") as store:
        store.claim({"the function": "0"}, bool(list(store.entries())), allow_changes=False)
        for record in records:
            store.log(record)


@pytest.fixture
def sample(tmp_path):
    shutil.copytree(Path(__file__).with_name("format-1"), path := tmp_path / "sweep")
    for one in (path, *path.iterdir()):
        one.chmod(0o700)
    return path


def test_the_sample_opens_with_no_client(sample):
    assert resume.map(bytes, [2**17, 3, 0], store=sample) == [bytes(2**17), bytes(3), b""]


def test_the_manuals_reader_opens_the_sample(sample):
    source = re.search(r"```python\n(import pickle.*?)```", (PROJECT / "docs/reference/resume.md").read_text(), re.S)[1]
    exec(source, namespace := {})
    assert dict(namespace["read"](sample)) == {"(0,)": b"", "(3,)": bytes(3), "(131072,)": bytes(2**17)}


def test_a_cut_record_is_no_result_and_hides_no_later_one(tmp_path):
    log(whole := tmp_path / "whole", [1, 2], [3])
    content = (whole / "finished-1.log").read_bytes()
    for end in range(len(content)):
        for name, tail in (("cut", b""), ("zeros", bytes(len(content) - end))):
            shutil.copytree(whole, path := tmp_path / f"{name}-{end}")
            (path / "finished-1.log").write_bytes(content[:end] + tail)
            log(path, [4])
            assert entries(path) in ([4], [1, 2, 4])


@pytest.mark.parametrize("name", ["", "finished-1.log", "large-node01.bin"])
def test_a_store_that_another_account_can_write_is_refused(sample, name):
    (sample / name).chmod(0o770)
    with pytest.raises(DaskSlurmError, match="other accounts can write"):
        resume.map(bytes, [2**17], store=sample)


@pytest.mark.parametrize("file", ["sweep", "sweep/notes.txt", "sweep/store.json"])
def test_a_path_that_is_not_ours_is_refused_untouched(tmp_path, file):
    (tmp_path / file).parent.mkdir(exist_ok=True)
    (tmp_path / file).write_text("{}")
    before = sorted(tmp_path.rglob("*"))
    with pytest.raises(DaskSlurmError, match="is no store of"):
        resume.map(abs, [1], store=tmp_path / "sweep")
    assert sorted(tmp_path.rglob("*")) == before and (tmp_path / file).read_text() == "{}"


def test_a_newer_format_is_refused(sample):
    (sample / "store.json").write_text(json.dumps({"daskslurm": "resume.map", "format": 2}))
    with pytest.raises(DaskSlurmError, match="newer daskslurm"):
        entries(sample)


def test_a_live_writer_is_refused(sample):
    with Store.opened(sample, "resume.map"), pytest.raises(DaskSlurmError, match=r"process \d+ on .* is writing"):
        entries(sample)


@pytest.mark.parametrize("is_alive", [True, False])
def test_a_writer_on_a_host_whose_locks_do_not_reach_this_one(sample, monkeypatch, is_alive):
    def beat(time):
        (sample / "draft").write_text(json.dumps({"host": "elsewhere", "pid": 7, "time": time}))
        (sample / "draft").replace(sample / "lock")

    def poll_while_it_beats(*args, **kwargs):
        for time in (1, 2):
            beat(time)
            yield

    beat(0)
    if is_alive:
        monkeypatch.setattr(lock.polling, "poll", poll_while_it_beats)
        with pytest.raises(DaskSlurmError, match="process 7 on elsewhere is writing"):
            entries(sample)
    else:
        monkeypatch.setattr(lock, "_DEAD_AFTER", 1)
        assert len(entries(sample)) == 3
