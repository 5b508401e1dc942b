"""The ingress process: visits to sandboxes' ports, on asyncio."""

import asyncio
import os
import signal

from appliance.environment import ingress_port
from appliance.errors import Conflict
from appliance.ingress.server import Ingress
from appliance.ingress.visit import first_of
from appliance.store import notifications


async def _serve() -> None:
    ingress, stop, port = Ingress(), asyncio.Event(), ingress_port()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    try:
        server = await asyncio.start_server(ingress.serve, "127.0.0.1", port, backlog=1024)
    except OSError as error:
        raise Conflict(f"port {port} cannot be used: {error.strerror}; set FUMEHOOD_INGRESS_PORT") from None
    notifications.listen("ingress")
    await first_of(stop.wait(), ingress.register.keep_reviewing(), ingress.register.keep_recording())
    server.close()
    await ingress.register.close()
    os._exit(0)  # A thread may still be waiting for a guest that does not answer.


def main() -> None:
    asyncio.run(_serve())
