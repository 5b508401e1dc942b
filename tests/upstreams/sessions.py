"""A server that takes a login once, and from then on only its cookie."""

import secrets


class Sessions:
    """`answer` is a handler for an Upstream. /login redirects to /home, which names the session, by its number."""

    def __init__(self, authorization):
        self.authorization, self.issued = authorization, []

    def answer(self, call):
        cookie = (call.headers["Cookie"] or "").removeprefix("session=")
        if call.path == "/login" and call.headers["Authorization"] == self.authorization:
            self.issued.append(value := secrets.token_hex(16))
            call.reply(value, 302, {"Location": "/home", "Set-Cookie": f"session={value}; Path=/; Secure; HttpOnly"})
        elif cookie not in self.issued:
            call.reply("no session", 403)
        else:
            call.reply(cookie if call.path == "/echo" else f"session {self.issued.index(cookie) + 1}")
