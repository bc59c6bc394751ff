"""Large frames between two comms, with the threads at either end or at both."""

import asyncio
import socket
import threading
import time

import numpy as np
import pytest
from distributed.comm.core import CommClosedError
from distributed.protocol import to_serialize
from tornado.iostream import IOStream

from daskslurm.comm import bulk
from daskslurm.comm.tcp import TCP

SIZES = [10, bulk.LARGE - 1, 5 * bulk.LARGE, 3, 3 * bulk.LARGE + 1, 2**26 + 5, 7]


def pair(with_threads=(True, True)):
    with socket.create_server(("127.0.0.1", 0)) as server:
        sockets = socket.create_connection(server.getsockname()), server.accept()[0]
    comms = [TCP(IOStream(one, max_buffer_size=2**30), "tcp://a", "tcp://b") for one in sockets]
    for comm, has_threads in zip(comms, with_threads, strict=True):
        if has_threads:
            bulk.BulkTransfers(comm.stream)
    return comms


def array(size):
    return np.random.default_rng(size).integers(0, 256, size, dtype="u1")


def threads():
    return sum(one.name == "daskslurm-transfer" for one in threading.enumerate())


def run(main):
    async def checked():
        await asyncio.wait_for(main(), 30)
        while threads():
            await asyncio.sleep(0.01)

    asyncio.run(asyncio.wait_for(checked(), 40))


@pytest.mark.parametrize("with_threads", [(True, True), (True, False)])
def test_messages_arrive_whole_and_in_order_in_both_directions_at_once(with_threads):
    async def talk(comm):
        for size in SIZES:
            await comm.write(to_serialize(array(size)))
        for size in SIZES:
            assert np.array_equal(await comm.read(), array(size))

    async def main():
        comms = pair(with_threads)
        await asyncio.gather(*map(talk, comms))
        await asyncio.gather(*(comm.close() for comm in comms))

    run(main)


def test_closing_sends_what_was_written_and_the_threads_are_bounded():
    async def main():
        pairs = [pair() for _ in range(12)]
        for sender, _ in pairs:
            await sender.write(to_serialize(array(5 * bulk.LARGE)))
        closing = asyncio.gather(*(sender.close() for sender, _ in pairs))
        await asyncio.sleep(0.2)
        assert threads() == 8
        began = time.thread_time()
        await asyncio.sleep(0.5)
        assert time.thread_time() - began < 0.1  # The loop does not spin meanwhile.
        for _, receiver in pairs:
            assert np.array_equal(await receiver.read(), array(5 * bulk.LARGE))
            receiver.abort()
        await closing

    run(main)


@pytest.mark.parametrize("end", ["cancel", "abort", "peer"])
def test_a_read_that_is_cut_off_ends_its_thread(end):
    async def main():
        sender, receiver = pair()
        await sender.stream.write((5 * bulk.LARGE).to_bytes(8, "little") + bytes(100_000))
        reading = asyncio.create_task(receiver.read())
        while not threads():
            await asyncio.sleep(0.01)
        {"cancel": reading.cancel, "abort": receiver.abort, "peer": sender.abort}[end]()
        with pytest.raises(asyncio.CancelledError if end == "cancel" else CommClosedError):
            await reading
        assert receiver.closed()
        sender.abort()

    run(main)


@pytest.mark.parametrize("who", [0, 1])
def test_a_write_that_is_cut_off_ends_its_thread(who):
    async def main():
        comms = pair()
        await comms[0].write(to_serialize(array(10 * bulk.LARGE)))
        while not threads():
            await asyncio.sleep(0.01)
        comms[who].abort()
        while not comms[0].closed():
            await asyncio.sleep(0.01)
        comms[1].abort()

    run(main)
