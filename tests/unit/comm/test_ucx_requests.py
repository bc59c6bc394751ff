"""Waiting for a request of UCXX's."""

import asyncio

import pytest
from distributed.comm.core import CommClosedError

pytestmark = pytest.mark.rapids


def finish(monkeypatch, work, is_closed, every=0.01):
    from daskslurm.comm import ucx_requests

    monkeypatch.setattr(ucx_requests, "_CHECK_EVERY", every)
    return ucx_requests.finish(work, lambda: None, is_closed)


def test_a_request_that_outlives_its_endpoint_fails_and_is_not_cancelled(monkeypatch):
    async def main():
        request = asyncio.Future()
        with pytest.raises(CommClosedError):
            await asyncio.wait_for(finish(monkeypatch, asyncio.wait_for(request, None), lambda: True), 30)
        await asyncio.sleep(0.01)
        assert not request.cancelled()

    asyncio.run(main())


def test_a_request_on_an_open_endpoint_is_waited_for(monkeypatch):
    assert asyncio.run(finish(monkeypatch, asyncio.sleep(0.2, "answer"), lambda: False)) == "answer"


def test_what_has_arrived_is_still_delivered_after_the_endpoint_has_closed(monkeypatch):
    async def main():
        request = asyncio.Future()

        def is_closed():
            request.set_result("answer")
            return True

        return await finish(monkeypatch, asyncio.wait_for(request, None), is_closed, every=2)

    assert asyncio.run(main()) == "answer"
