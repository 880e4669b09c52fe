"""A scheduler whose dashboard answers only to a token. Other users share its node, so loopback would be no shelter."""

from __future__ import annotations

import hmac
import secrets
from importlib.util import find_spec
from typing import Any

from distributed import Scheduler
from distributed.http.utils import get_handlers
from tornado import httputil, routing, web
from tornado.httpserver import HTTPServer
from tornado.netutil import bind_sockets

from hpckit.model.errors import missing_extra
from hpckit.records.contact import Contact

_ROUTES = ("scheduler.info", "scheduler.json", "health", "statics")


class GatedScheduler(Scheduler):
    def __init__(self, host: str, **options: Any) -> None:
        self._gate, self._gate_host = _Gate(self), host
        super().__init__(host=host, dashboard=False, **options)

    def start_http_server(self, routes: Any, *_: Any, **__: Any) -> None:
        from distributed.http.routing import RoutingApplication

        self.http_application = RoutingApplication([])
        sockets = bind_sockets(0, self._gate_host)
        server: Any = HTTPServer(self._gate)
        server.add_sockets(sockets)
        server.address, server.port = sockets[0].getsockname()[:2]
        self.http_server = self.services["dashboard"] = server

    @property
    def contact(self) -> Contact:
        return Contact(self.address, f"{self._gate_host}:{self.services['dashboard'].port}", self._gate.token)


class _Gate(routing.Router):
    def __init__(self, scheduler: Any) -> None:
        self.scheduler = scheduler
        self.token = secrets.token_urlsafe(24)
        self.loaded = False

    def find_handler(self, request: httputil.HTTPServerRequest, **_: Any) -> httputil.HTTPMessageDelegate | None:
        # A browser sends a host's cookies to all its ports, so each dashboard needs a name of its own.
        name = f"hpckit-{self.scheduler.http_server.port}"
        if self.admits(request.query_arguments.get("token", [b""])[-1]):
            return _answer(request, 302, cookie=(name, self.token))
        if not self.admits(request.cookies[name].value.encode() if name in request.cookies else b""):
            return _answer(request, 403, "This dashboard needs its token; `hpckit cluster list` gives the link.")
        if find_spec("bokeh") is None:
            return _answer(request, 501, str(missing_extra("bokeh", "notebook")))
        self.load()
        handler: httputil.HTTPMessageDelegate = self.scheduler.http_application.find_handler(request)
        return handler

    def admits(self, offered: bytes) -> bool:
        return hmac.compare_digest(offered, self.token.encode())

    def load(self) -> None:
        """Bokeh takes longer to import than the whole cluster takes to start, so it waits for the first visitor."""
        if not self.loaded:
            from distributed.dashboard.scheduler import connect

            self.loaded, application = True, self.scheduler.http_application
            routes = get_handlers(self.scheduler, [f"distributed.http.{name}" for name in _ROUTES], "/")
            application.add_handlers(".*", routes)
            connect(application, self.scheduler.http_server, self.scheduler, prefix="/")


def _answer(
    request: httputil.HTTPServerRequest, status: int, text: str = "", cookie: tuple[str, str] | None = None
) -> httputil.HTTPMessageDelegate:
    class Answer(web.RequestHandler):
        def prepare(self) -> None:
            self.set_status(status)
            self.set_header("Content-Type", "text/plain")
            if cookie:
                self.set_cookie(*cookie, httponly=True, samesite="Lax")
                self.set_header("Location", "status")  # relative, since a proxy may stand before it
            self.finish(text)

    return web.Application(log_function=lambda _: None).get_handler_delegate(request, Answer)
