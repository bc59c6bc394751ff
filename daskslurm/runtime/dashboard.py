"""The scheduler's HTTP server: behind a token, and with bokeh loaded only when a page is first asked for."""

import asyncio
import hmac
import importlib
from typing import Any
from urllib.parse import urlencode

from distributed import Scheduler
from tornado import httputil, web

_HOW = "This dashboard needs its token. `daskslurm status JOB` prints the link that holds it.\n"
_IDLE_CONNECTION = 60.0
_NO_BOKEH = "The dashboard needs bokeh: install daskslurm[dashboard].\n"


class _Handler(web.RequestHandler):
    def compute_etag(self) -> None:
        return None


@web.stream_request_body  # or tornado would first take in a body of up to 100 MB
class _Forbidden(_Handler):
    def prepare(self) -> None:
        self.set_status(403)
        self.finish(_HOW)

    def data_received(self, chunk: bytes) -> None:
        """Dropped."""


def _without_token(request: httputil.HTTPServerRequest) -> str:
    query = urlencode({name: value for name, value in request.query_arguments.items() if name != "token"}, True)
    return "/" + request.path.lstrip("/\\") + (f"?{query}" if query else "")


class _Remember(_Handler):
    """Moves the token into a cookie, which pages, their scripts and their websockets all send."""

    def initialize(self, cookie: str, token: str) -> None:
        self.set_cookie(cookie, token, httponly=True, samesite="Lax")

    def get(self) -> None:
        self.redirect(_without_token(self.request))


class _Loading(_Handler):
    def initialize(self, pages: "_Pages") -> None:
        self._pages = pages

    async def get(self) -> None:
        if await self._pages.load():
            self.set_status(307)
            self.set_header("Location", "/" + (self.request.uri or "").lstrip("/\\"))
        else:
            self.set_status(501)
            self.write(_NO_BOKEH)


class _Pages:
    def __init__(self, scheduler: Scheduler, prefix: str, wanted: bool) -> None:
        self._scheduler = scheduler
        self._prefix = prefix
        self.pending = wanted

    async def load(self) -> bool:
        try:
            module = await asyncio.to_thread(importlib.import_module, "distributed.dashboard.scheduler")
        except ImportError:
            return False
        if self.pending:
            self.pending = False
            scheduler = self._scheduler
            module.connect(scheduler.http_application, scheduler.http_server, scheduler, prefix=self._prefix)
        return True


def install(scheduler: Scheduler, token: str, prefix: str, with_pages: bool) -> None:
    """Call before the event loop runs again, so that no request is ever served unguarded."""
    application = scheduler.http_application
    route = application.find_handler
    pages = _Pages(scheduler, prefix, with_pages)
    # Cookies ignore ports, and tunnels to several clusters all end on localhost.
    cookie = f"daskslurm-{scheduler.service_ports['dashboard']}"

    def is_token(offered: bytes) -> bool:
        return hmac.compare_digest(offered, token.encode())

    def find_handler(request: httputil.HTTPServerRequest, **kwargs: Any) -> Any:
        if token:
            in_link = any(map(is_token, request.query_arguments.get("token", [])))
            header = request.headers.get("Authorization", "").rpartition(" ")[2]
            remembered = request.cookies[cookie].value if cookie in request.cookies else ""
            if not (in_link or is_token(header.encode()) or is_token(remembered.encode())):
                return application.get_handler_delegate(request, _Forbidden)
            if in_link:
                request.uri = _without_token(request)  # tornado logs it with any error
            if in_link and request.method == "GET" and "text/html" in request.headers.get("Accept", ""):
                return application.get_handler_delegate(request, _Remember, {"cookie": cookie, "token": token})
        handler = route(request, **kwargs)
        if pages.pending and issubclass(handler.handler_class, web.ErrorHandler):
            return application.get_handler_delegate(request, _Loading, {"pages": pages})
        return handler

    def log_request(handler: web.RequestHandler) -> None:
        """Tornado's own line would hold the token, and strangers could fill the log with it."""

    application.find_handler = find_handler  # type: ignore[method-assign]
    scheduler.http_server.conn_params.header_timeout = _IDLE_CONNECTION
    application.settings["log_function"] = log_request
