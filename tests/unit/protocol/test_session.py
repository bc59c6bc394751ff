"""Links that break, fall silent and are dialled again, on loopback."""

import asyncio

import pytest

from daskslurm.process import uptime
from daskslurm.protocol import channel, message
from daskslurm.protocol.agent import Stop
from daskslurm.protocol.hellos import Answer, Load, Status
from daskslurm.protocol.message import Unknown
from daskslurm.protocol.session import Session

KEY, TIMEOUT = bytes(32), 0.6


class Pair:
    """Both ends of one session."""

    async def __aenter__(self):
        self.far, self.links = None, []
        self.server = await channel.listen("127.0.0.1", KEY, self._welcome)
        self.near = Session(await self._dial(), TIMEOUT)
        self.near.keep_dialling(self._dial)
        while not self.far:
            await asyncio.sleep(0.01)
        return self

    async def _dial(self):
        self.links.append(await channel.dial(["127.0.0.1"], self.server.sockets[0].getsockname()[1], KEY, 10))
        return self.links[-1]

    async def _welcome(self, link):
        self.far_link = link
        if self.far:
            self.far.attach(link)
        else:
            self.far = Session(link, TIMEOUT)

    async def __aexit__(self, *_):
        self.near.abandon(), self.far.abandon(), self.server.close()


async def take(session, count):
    messages = aiter(session)
    return [int((await anext(messages)).why) for _ in range(count)]


def reset(pair):
    pair.far_link.reset()


def lose_all(pair):
    pair.links[-1].write = pair.far_link.write = lambda encoded: None


@pytest.mark.parametrize("trouble", [reset, lose_all])
def test_every_message_arrives_once_and_in_order(trouble):
    async def exchange():
        async with asyncio.timeout(60), Pair() as pair:
            for number in range(30):
                if number % 10 == 3:
                    trouble(pair)
                pair.near.send(Stop(str(number))), pair.far.send(Stop(str(number)))
                if number % 10 == 9:
                    expected = list(range(number - 9, number + 1))
                    assert [await take(pair.far, 10), await take(pair.near, 10)] == [expected] * 2
            assert len(pair.links) >= 4 and not pair.near.ended.is_set() and not pair.far.ended.is_set()

    uptime.run(exchange())


def test_a_close_delivers_what_was_sent_and_ends_the_other_end():
    async def exchange():
        async with asyncio.timeout(60), Pair() as pair:
            pair.near.send(Stop("x" * 2**22))
            await pair.near.close()
            return [len(one.why) async for one in pair.far]

    assert uptime.run(exchange()) == [2**22]


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        (b'{"kind": "status", "run": "7/run-1"}', Status(run="7/run-1", protocol=1)),
        (b'{"kind": "answer", "snapshot": {}, "restarts": 2, "lost": {"n2": "x"}}', Answer(Load(), 2, {"n2": "x"})),
        (b'{"kind": "answer", "snapshot": {"kind": "snapshot", "workers": 3}}', Answer(Load(3))),
        (b'{"kind": "from-the-future"}', Unknown("from-the-future")),
        (b'{"kind": "stop", "why": 7}', Unknown("stop")),
    ],
)
def test_other_releases_messages(line, expected):
    assert message.decode(line) == (0, expected)
