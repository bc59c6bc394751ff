"""The scheduler's HTTP server: behind a token, and with bokeh loaded only when a page is first asked for."""

import asyncio
import hmac
import importlib
import re
from contextlib import suppress
from importlib.util import find_spec
from typing import Any
from urllib.parse import quote, unquote, urlencode

from distributed import Scheduler
from distributed.http.scheduler import info
from tornado import httputil, web

_HOW = "This dashboard needs its token. `daskslurm status JOB` prints the link that holds it.\n"
_IDLE_CONNECTION = 60.0
_NO_BOKEH = "The dashboard needs bokeh: install daskslurm[dashboard].\n"
_TOKEN_IN_PATH = re.compile(r"/token(?:=|%3[Dd])([^/]*)(?=/)")
# Dask decodes a worker's address a second time, and then takes a + for a space.
_PLUS_IN_SCHEME = re.compile(r"(/info/(?:worker|logs|call-stacks)/\w+)(?:\+|%2[Bb])")
_TASK_PAGE = re.compile(r"(.*/info/(?:task|call-stack)/)(.*\+.*)\.html")
# These exist without bokeh, and list its pages.
_LISTS = ("/individual-plots.json", "/sitemap.json")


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


def _with_query(path: str, arguments: dict[str, list[bytes]]) -> str:
    return f"{path}?{urlencode(arguments, True)}" if arguments else path


def _but_token(request: httputil.HTTPServerRequest) -> dict[str, list[bytes]]:
    return {name: value for name, value in request.query_arguments.items() if name != "token"}


def _same_page(request: httputil.HTTPServerRequest) -> str:
    """Relative, so that it holds behind a proxy that adds a prefix and does not rewrite redirects."""
    return "./" + request.path.rpartition("/")[2]


class _Remember(_Handler):
    """Moves the token into a cookie, which pages, their scripts and their websockets all send."""

    def initialize(self, cookie: str, token: str) -> None:
        # On a hub, other people's servers share the browser's host.
        path = self.request.headers.get("X-Forwarded-Prefix", "")
        path = path if re.fullmatch(r"/[\w/:.@%~-]*", path, re.ASCII) else "/"
        self.set_cookie(cookie, token, path=path, httponly=True, samesite="Lax")

    def get(self) -> None:
        self.redirect(_with_query(_same_page(self.request), _but_token(self.request)))


class _ToStatus(_Handler):
    """Dask's own redirect drops a proxy's prefix."""

    def get(self) -> None:
        self.redirect(_with_query("./status", self.request.query_arguments))


class _Loading(_Handler):
    def initialize(self, pages: "_Pages") -> None:
        self._pages = pages

    async def get(self) -> None:
        if await self._pages.load():
            self.set_status(307)
            self.set_header("Location", _with_query(_same_page(self.request), self.request.query_arguments))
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


def _with_spaces(path: str, scheduler: Scheduler) -> str:
    """Dask's links write a space in a task's key as +, and its pages do not read that back."""
    if match := _TASK_PAGE.fullmatch(path):
        wanted = unquote(match[2])
        for key in map(str, scheduler.tasks):
            if key.replace(" ", "+") == wanted:
                return f"{match[1]}{quote(quote(key))}.html"
    return path


def _lists_pages(request: httputil.HTTPServerRequest) -> bool:
    return request.path.endswith(_LISTS) and find_spec("bokeh") is not None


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
        in_path = _TOKEN_IN_PATH.search(request.path)
        request.path = _PLUS_IN_SCHEME.sub(r"\1%252B", _TOKEN_IN_PATH.sub("", request.path, count=1))
        request.uri = _with_query(request.path, _but_token(request))  # tornado logs it with any error
        if token:
            in_link = any(map(is_token, request.query_arguments.get("token", [])))
            header = request.headers.get("Authorization", "").rpartition(" ")[2]
            remembered = request.cookies[cookie].value if cookie in request.cookies else ""
            offered = (header, remembered, in_path[1] if in_path else "")
            if not (in_link or any(is_token(one.encode()) for one in offered)):
                return application.get_handler_delegate(request, _Forbidden)
            if in_link and request.method == "GET" and "text/html" in request.headers.get("Accept", ""):
                return application.get_handler_delegate(request, _Remember, {"cookie": cookie, "token": token})
        if with_pages and request.path == f"/{prefix.strip('/')}/".replace("//", "/"):
            return application.get_handler_delegate(request, _ToStatus)
        request.path = _with_spaces(request.path, scheduler)
        handler = route(request, **kwargs)
        if pages.pending and (issubclass(handler.handler_class, web.ErrorHandler) or _lists_pages(request)):
            return application.get_handler_delegate(request, _Loading, {"pages": pages})
        return handler

    def log_request(handler: web.RequestHandler) -> None:
        """Tornado's own line would hold the token, and strangers could fill the log with it."""

    application.find_handler = find_handler  # type: ignore[method-assign]
    scheduler.http_server.conn_params.header_timeout = _IDLE_CONNECTION
    application.settings["log_function"] = log_request
    # Dask's value climbs one directory too far, which only shows under a prefix.
    getattr(info, "rel_path_statics", {})["rel_path_statics"] = "../.."
    with suppress(OSError):  # for a proxy on this node that may reach only localhost
        scheduler.http_server.listen(scheduler.service_ports["dashboard"], "127.0.0.1")
