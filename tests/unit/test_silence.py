"""Who is blamed when links fall silent."""

import asyncio
import socket

import pytest

from daskslurm.link import BEATS, Link
from daskslurm.rundir.paths import RunDirectory
from daskslurm.settings.options import Settings
from daskslurm.supervise.meeting import Meeting
from daskslurm.supervise.roster import Roster
from daskslurm.supervise.verdict import Verdict

TIMEOUT = 1.2


class Chair:
    def heard(self, node, message):
        raise AssertionError(message)

    def lost(self, node, silent, on_fast_network):
        self.roster.lost(node, silent, "ib0")


async def blamed(directory, kind, last_beats):
    chair, verdict = Chair(), Verdict()
    meeting = Meeting("run", ["head", *last_beats], TIMEOUT, chair, None)
    chair.roster = Roster(RunDirectory(directory), Settings(node_timeout=TIMEOUT), "head", meeting, verdict, None)

    async def beat(link, count):
        for _ in range(count):
            await asyncio.sleep(TIMEOUT / BEATS)
            link.send("beat")

    links, tasks = [], []
    for node, count in last_beats.items():
        near, far = [await Link.over(end) for end in socket.socketpair()]
        far.send(kind, run="run", node=node)
        links += [near, far]
        tasks += [asyncio.create_task(meeting.welcome(near)), asyncio.create_task(beat(far, count))]
    await asyncio.wait_for(verdict.wait(), 60)
    for link in links:
        await link.flush_and_close()
    return verdict.failures[0].host


@pytest.mark.parametrize("kind", ["agent", "pulse"])
@pytest.mark.parametrize(("last_beats", "culprit"), [({"a": 1, "b": 3}, "head"), ({"a": 1, "b": 999}, "a")])
@pytest.mark.any_dask
def test_the_head_is_blamed_only_if_all_fall_silent_about_together(tmp_path, kind, last_beats, culprit):
    assert asyncio.run(blamed(tmp_path, kind, last_beats)) == culprit
