"""Waiting for a request of UCXX's."""

import asyncio

import pytest
from distributed.comm.core import CommClosedError

pytestmark = pytest.mark.rapids


@pytest.fixture
def closes():
    return []


@pytest.fixture
def finish(monkeypatch, closes):
    from daskslurm.comm import ucx_requests

    monkeypatch.setattr(ucx_requests, "_CHECK_EVERY", 0.01)
    return lambda work, is_closed: ucx_requests.finish(work, lambda: closes.append("closed"), is_closed)


@pytest.mark.parametrize(("is_closed", "timeout", "error"), [(True, 30, CommClosedError), (False, 0.1, TimeoutError)])
def test_giving_up_closes_the_endpoint_and_leaves_the_request(finish, closes, is_closed, timeout, error):
    async def main():
        request = asyncio.Future()
        with pytest.raises(error):
            await asyncio.wait_for(finish(asyncio.wait_for(request, None), lambda: is_closed), timeout)
        await asyncio.sleep(0.01)
        assert closes and not request.cancelled()

    asyncio.run(main())


def test_a_request_on_an_open_endpoint_is_waited_for(finish, closes):
    assert asyncio.run(finish(asyncio.sleep(0.2, "answer"), lambda: False)) == "answer" and not closes


def test_what_has_arrived_is_still_delivered_after_the_endpoint_has_closed(finish):
    async def main():
        request = asyncio.Future()

        def is_closed():
            request.set_result("answer")
            return True

        return await finish(asyncio.wait_for(request, None), is_closed)

    assert asyncio.run(main()) == "answer"
