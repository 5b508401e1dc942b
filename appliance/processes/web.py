"""The web process: gunicorn with one worker and many threads."""

import gc
import re
from typing import Any

from django.core.wsgi import get_wsgi_application
from gunicorn.app.base import BaseApplication

from appliance import hangups
from appliance.access import concurrency
from appliance.environment import host_settings
from appliance.store import notifications
from webui import streams
from webui.api import unparsed

_CONTAINMENT = re.compile(r"/(lockdown|suspend|revoke)/$")


class Worker(unparsed.Worker):
    def handle_request(self, req: Any, conn: Any) -> Any:
        with hangups.serving(conn.sock), concurrency.request(urgent=bool(_CONTAINMENT.search(req.path))):
            return super().handle_request(req, conn)


class Server(BaseApplication):
    def __init__(self, port: int) -> None:
        self.port = port
        super().__init__()

    def load_config(self) -> None:
        threads = streams.MOST + concurrency.MOST_WAITING + host_settings.WEB_THREADS
        options = {
            "bind": f"127.0.0.1:{self.port}",
            "worker_class": "appliance.processes.web.Worker",
            "limit_request_line": 8190,
            "workers": 1,  # Rate limits, stream slots and notifications are kept in this one process.
            "threads": threads,  # Each is started when it is first needed.
            "worker_connections": threads + 768,  # The rest are idle connections.
            "keepalive": 620,  # Longer than clients keep an idle connection, so that they close it first.
            "timeout": 120,
            "graceful_timeout": 2,
            "loglevel": "warning",
            "worker_tmp_dir": "/dev/shm",  # The heartbeat goes on when a disk is full.
            "control_socket_disable": True,
            "umask": 0o007,
        }
        for name, value in options.items():
            self.cfg.set(name, value)

    def load(self) -> Any:
        from django.urls import get_resolver

        application = get_wsgi_application()
        get_resolver().reverse_dict  # noqa: B018  Import every view now, not during the first request.
        gc.freeze()  # Else a burst of requests has all that was imported walked, perhaps while the write lock is held.
        notifications.listen("web")
        return application


def main() -> None:
    Server(host_settings.PORT).run()
