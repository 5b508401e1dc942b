"""An HTTPS service on loopback that wants a key, with a profile, a secret and an agent of the same name for it."""

import os
import threading

from tests.upstreams import Authority, Upstream


class Service(Upstream):
    def __init__(self, appliance, name, **role):
        self.name, self.host, self.key = name, f"{name}.corp.example", f"sk-{os.urandom(12).hex()}"
        self.hung_up = threading.Event()
        authority = Authority(f"{name} CA")
        super().__init__(authority.context(self.host), self._answer)
        self.url = f"https://{self.host}:{self.port}"
        appliance.apply(
            {
                "hosts": {self.host: "127.0.0.1"},
                "trusted_cas": {name: authority.pem},
                "profiles": {name: {"allow": [self.url]}},
                "secrets": {name: {"env": "API_KEY", "send_to": [self.url]}},
            }
        )
        appliance.set_secret(name, self.key)
        self.defaults = {"profile": name, "secrets": [name]}
        self.agent = appliance.agent(name, defaults=self.defaults, **role)

    def seen(self, path):
        return [call for call in self.requests if call.path == path]

    def _answer(self, call):
        if call.path.startswith("/hold"):  # A reply that lasts until the other side ends it.
            self.hung_up.clear()
            call.start()
            call.chunk(b"holding\n")
            try:
                call.sock.recv(1)
            finally:
                call.last = True
                self.hung_up.set()
        elif call.path == "/echo":
            call.reply(f"you sent {call.headers['Authorization']}")
        else:
            call.reply("welcome\n" if call.headers["Authorization"] == f"Bearer {self.key}" else "who are you?\n")
