import asyncio
import stat
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given
from hypothesis import strategies as st

from daskslurm.auth import handshake, key
from daskslurm.auth.handshake import OPENING_SIZE, PROOF_SIZE, AuthenticationError
from daskslurm.auth.pending import PendingHandshakes
from daskslurm.errors import DaskSlurmError
from daskslurm.protocol import channel
from daskslurm.protocol.agent import Stop

KEY, ADDRESS = bytes(range(32)), "10.0.0.1:5000"
keys = st.binary(min_size=32, max_size=32)


def exchange(caller=(KEY, ADDRESS), listener=(KEY, ADDRESS), flip=None):
    """Returns whether each end accepted, and what each sent. `flip` is (end, bit) to change on the wire."""
    sent = [bytearray(), bytearray()]

    async def both():
        readers = [asyncio.StreamReader(), asyncio.StreamReader()]

        async def end(side, speak, secrets):
            async def write(data):
                start = len(sent[side])
                sent[side] += data
                if flip and flip[0] == side and start <= flip[1] // 8 < len(sent[side]):
                    sent[side][flip[1] // 8] ^= 1 << flip[1] % 8
                readers[1 - side].feed_data(sent[side][start:])

            try:
                await speak(readers[side].readexactly, write, *secrets)
            except (AuthenticationError, EOFError):
                return False
            finally:
                readers[1 - side].feed_eof()
            return True

        return await asyncio.gather(end(0, handshake.call, caller), end(1, handshake.answer, listener))

    return asyncio.run(both()), sent


def accepts(speak, script):
    """Does an honest end accept a peer that sends `script(what it has heard so far, size)`?"""
    heard = bytearray()

    async def read(size):
        return bytes(script(heard, size))

    async def write(data):
        heard.extend(data)

    try:
        asyncio.run(speak(read, write, KEY, ADDRESS))
    except AuthenticationError:
        return False
    return True


@given(keys, keys, st.sampled_from([ADDRESS, "10.0.0.1:500", "10.0.0.2:5000"]), st.booleans())
def test_both_accept_only_with_one_key_and_one_address(first, second, address, same_key):
    second = first if same_key else second
    accepted, sent = exchange((first, ADDRESS), (second, address))
    assert accepted == [first == second and address == ADDRESS] * 2
    assert [len(side) for side in sent] == [OPENING_SIZE + PROOF_SIZE] * 2


@given(st.integers(0, 1), st.integers(0, 8 * (OPENING_SIZE + PROOF_SIZE) - 1))
def test_any_changed_bit_is_noticed_by_its_receiver(side, bit):
    assert not exchange(flip=(side, bit))[0][1 - side]


@pytest.mark.parametrize(("side", "speak"), [(0, handshake.answer), (1, handshake.call)])
def test_a_recording_cannot_be_replayed(side, speak):
    recording = exchange()[1][side]
    assert not accepts(speak, lambda _, size: recording[:size] if size == OPENING_SIZE else recording[-size:])


def test_a_callers_own_words_cannot_be_reflected():
    assert not accepts(handshake.call, lambda heard, size: heard[-size:])


@given(st.binary(min_size=64, max_size=64), st.sampled_from([b"", handshake.MAGIC + handshake.VERSION]))
def test_noise_is_refused(noise, start):
    for speak in (handshake.answer, handshake.call):
        assert not accepts(speak, lambda _, size: (start + noise)[:size])


def test_silence_meets_the_deadline():
    with pytest.raises(TimeoutError):
        asyncio.run(handshake.answer(lambda _: asyncio.Event().wait(), None, KEY, ADDRESS, timeout=0.01))


def test_a_full_gate_drops_whoever_has_waited_longest():
    async def crowd():
        handshakes, callers = PendingHandshakes(limit=2), [asyncio.get_running_loop().create_future() for _ in range(3)]

        def drop(caller):
            return lambda: caller.done() or caller.set_exception(ConnectionError())

        admitted = asyncio.gather(*(handshakes.run(caller, drop(caller), "peer") for caller in callers))
        await asyncio.sleep(0)
        for caller in callers[1:]:
            caller.set_result(None)
        return await asyncio.wait_for(admitted, 10)

    assert asyncio.run(crowd()) == [False, True, True]


def test_a_link_carries_the_findings_of_a_large_cluster():
    async def echo(link):
        link.send(await link.receive())
        await link.flush_and_close()

    async def there_and_back():
        async with await channel.listen("127.0.0.1", KEY, echo) as server:
            link = await channel.dial(["127.0.0.1"], server.sockets[0].getsockname()[1], KEY, 10)
            link.send(Stop("x" * 2**22))
            answer = await asyncio.wait_for(link.receive(), 20)
            link.close()
            server.close()
            return answer

    assert len(asyncio.run(there_and_back()).why) == 2**22


def test_all_who_race_get_one_private_key(tmp_path):
    with ThreadPoolExecutor(16) as pool:
        assert len(set(pool.map(key.ensure_key, [tmp_path] * 64))) == 1
    path = key.key_path(tmp_path)
    assert list(path.parent.iterdir()) == [path]
    assert [stat.S_IMODE(one.stat().st_mode) for one in (path, path.parent)] == [0o600, 0o700]


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda path: path.chmod(0o640), "open to other accounts"),
        (lambda path: path.parent.chmod(0o777), "can replace"),
        (lambda path: path.write_text(""), "damaged"),
    ],
)
def test_an_unsafe_key_is_refused_and_kept(tmp_path, spoil, message):
    key.ensure_key(tmp_path)
    spoil(key.key_path(tmp_path))
    with pytest.raises(DaskSlurmError, match=message):
        key.ensure_key(tmp_path)
    assert key.key_path(tmp_path).exists()
