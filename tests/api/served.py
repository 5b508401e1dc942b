"""The web process alone, under gunicorn, on the database of the test that starts it."""

import os
import socket
import subprocess
import sys
from contextlib import contextmanager

from django.conf import settings

from tests.machines.launchers import eventually


@contextmanager
def web_process(**variables):
    """Yield its URL. `variables` are FUMEHOOD_* settings without the prefix."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    variables |= {"DATA": settings.LAYOUT.root, "PORT": port}
    env = os.environ | {f"FUMEHOOD_{name}": str(value) for name, value in variables.items()}
    with subprocess.Popen([sys.executable, "-m", "appliance.cli", "serve", "web"], env=env) as web:

        def listening():
            assert web.poll() is None
            with socket.socket() as probe:
                return probe.connect_ex(("127.0.0.1", port)) == 0

        try:
            eventually(listening)
            yield f"http://127.0.0.1:{port}"
        finally:
            web.terminate()
