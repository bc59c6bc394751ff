"""The scheduler's HTTP server requires a token, and loads bokeh only when a page is first requested."""

import asyncio
import hmac
import importlib
import re
import socket
from contextlib import suppress
from importlib.util import find_spec
from typing import Any
from urllib.parse import quote, unquote, urlencode

from distributed import Scheduler
from distributed.http.scheduler import info
from tornado import httputil, web

from daskslurm.auth import loopback

_NEEDS_TOKEN = (
    "This dashboard needs its token. If the cluster is yours, run `daskslurm status JOB` with its job id, "
    "and open the link that it prints.\n"
)
_HEADER_TIMEOUT = 60.0
_NO_BOKEH = "The dashboard needs bokeh: install daskslurm[dashboard].\n"
# Dask decodes a worker's address a second time, and then takes a + for a space.
_PLUS_IN_SCHEME = re.compile(r"(/info/(?:worker|logs|call-stacks)/\w+)(?:\+|%2[Bb])")
_TASK_PAGE = re.compile(r"(.*/info/(?:task|call-stack)/)(.*\+.*)\.html")
# These exist without bokeh, and list its pages.
_LISTS = ("/individual-plots.json", "/sitemap.json")
_reserved: list[socket.socket | None] = []  # They stay open for as long as this process runs.


class _Handler(web.RequestHandler):
    def compute_etag(self) -> None:
        return None


@web.stream_request_body  # Otherwise tornado would first read a body of up to 100 MB.
class _Forbidden(_Handler):
    def prepare(self) -> None:
        self.set_status(403)
        self.finish(_NEEDS_TOKEN)

    def data_received(self, chunk: bytes) -> None:
        """Discard the request's body."""


def _with_query(path: str, arguments: dict[str, list[bytes]]) -> str:
    return f"{path}?{urlencode(arguments, True)}" if arguments else path


def _query_without_token(request: httputil.HTTPServerRequest) -> dict[str, list[bytes]]:
    return {name: value for name, value in request.query_arguments.items() if name != "token"}


def _remove_token(request: httputil.HTTPServerRequest, cookie: str) -> None:
    """Remove the token from every part of the request that bokeh would copy into the page."""
    for name in ("Authorization", "Cookie"):
        request.headers.pop(name, None)
    request.cookies.pop(cookie, None)
    request.arguments.pop("token", None)
    request.query_arguments.pop("token", None)


def _same_page(request: httputil.HTTPServerRequest) -> str:
    """Return a relative URL, which works behind a proxy that adds a prefix and does not rewrite redirects."""
    return "./" + request.path.rpartition("/")[2]


class _SetCookie(_Handler):
    """Moves the token into a cookie, which pages, their scripts and their websockets all send."""

    def initialize(self, cookie: str, token: str) -> None:
        # On a hub, other people's servers share the browser's host.
        path = self.request.headers.get("X-Forwarded-Prefix", "")
        path = path if re.fullmatch(r"/[\w/:.@%~-]*", path, re.ASCII) else "/"
        self.set_cookie(cookie, token, path=path, httponly=True, samesite="Lax")

    def get(self) -> None:
        self.redirect(_with_query(_same_page(self.request), _query_without_token(self.request)))


class _ToStatus(_Handler):
    """Redirects to the status page. Dask's own redirect drops a proxy's prefix."""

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
    """Restore the spaces in a task's key. Dask's links write them as +, and its pages do not read that back."""
    if match := _TASK_PAGE.fullmatch(path):
        wanted = unquote(match[2])
        for key in map(str, scheduler.tasks):
            if key.replace(" ", "+") == wanted:
                return f"{match[1]}{quote(quote(key))}.html"
    return path


def _lists_pages(request: httputil.HTTPServerRequest) -> bool:
    return request.path.endswith(_LISTS) and find_spec("bokeh") is not None


def install(scheduler: Scheduler, token: str, prefix: str, with_pages: bool) -> None:
    """Install our routing. Call this before the event loop runs again, so that no request skips the token check."""
    application = scheduler.http_application
    route = application.find_handler
    pages = _Pages(scheduler, prefix, with_pages)
    # Cookies ignore ports, and tunnels to several clusters all end on localhost.
    cookie = f"daskslurm-{scheduler.service_ports['dashboard']}"

    def is_token(offered: bytes) -> bool:
        return hmac.compare_digest(offered, token.encode())

    def find_handler(request: httputil.HTTPServerRequest, **kwargs: Any) -> Any:
        request.path = _PLUS_IN_SCHEME.sub(r"\1%252B", request.path)
        request.uri = _with_query(request.path, _query_without_token(request))  # Tornado logs it with any error.
        if token:
            in_link = any(map(is_token, request.query_arguments.get("token", [])))
            header = request.headers.get("Authorization", "").rpartition(" ")[2]
            remembered = request.cookies[cookie].value if cookie in request.cookies else ""
            if not (in_link or is_token(header.encode()) or is_token(remembered.encode())):
                return application.get_handler_delegate(request, _Forbidden)
            if in_link and request.method == "GET" and "text/html" in request.headers.get("Accept", ""):
                return application.get_handler_delegate(request, _SetCookie, {"cookie": cookie, "token": token})
            _remove_token(request, cookie)
        if with_pages and request.path == f"/{prefix.strip('/')}/".replace("//", "/"):
            return application.get_handler_delegate(request, _ToStatus)
        request.path = _with_spaces(request.path, scheduler)
        handler = route(request, **kwargs)
        if pages.pending and (issubclass(handler.handler_class, web.ErrorHandler) or _lists_pages(request)):
            return application.get_handler_delegate(request, _Loading, {"pages": pages})
        return handler

    def log_request(handler: web.RequestHandler) -> None:
        """Log nothing. Tornado's own line would hold the token, and other users could fill the log with it."""

    application.find_handler = find_handler  # type: ignore[method-assign]
    scheduler.http_server.conn_params.header_timeout = _HEADER_TIMEOUT
    application.settings["log_function"] = log_request
    # Dask's value climbs one directory too far, which only shows under a prefix.
    getattr(info, "rel_path_statics", {})["rel_path_statics"] = "../.."
    with suppress(OSError):  # A proxy on this node may be allowed to reach only localhost.
        _reserved.append(loopback.reserve_ipv6(scheduler.service_ports["dashboard"]))
        scheduler.http_server.listen(scheduler.service_ports["dashboard"], "127.0.0.1")
