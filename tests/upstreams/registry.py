"""Debian's docker-registry behind TLS, with a token server of its own on another host name."""

import base64
import hashlib
import json
import ssl
import time
import uuid
from urllib.parse import parse_qs

import httpx
import jwt
from cryptography import x509
from cryptography.hazmat.primitives.serialization import Encoding, load_pem_private_key

from tests.upstreams.programs import Program, free_ports
from tests.upstreams.servers import Upstream

USER, PASSWORD = "robot", "r0b0t-5d8e1f3a9c"
OCI = "application/vnd.oci.image"


class Registry(Program):
    """Map `hosts` to 127.0.0.1 and trust `authority`. `secret` declares its login, whose value is PASSWORD."""

    def __init__(self, authority, name="registry.corp.example"):
        super().__init__()
        (self.port,), self.name, self.asked, self.issued = free_ports(1), name, [], []
        self.hosts = dict.fromkeys([name, f"auth.{name}"], "127.0.0.1")
        self._signer = authority.issue("token-signer")
        self.tokens = self.enter_context(Upstream(authority.context(f"auth.{name}"), self._answer))
        self.url, self.token_url = f"https://{name}:{self.port}", f"https://auth.{name}:{self.tokens.port}/token"
        self.secret = {"auth": f"registry:{USER}", "token_url": self.token_url, "send_to": [self.url]}
        pem, roots = str(self.write("server.pem", authority.issue(name, "127.0.0.1"))), self.write("ca", authority.pem)
        config = {
            "version": "0.1",
            "storage": {"filesystem": {"rootdirectory": str(self.folder / "data")}, "delete": {"enabled": True}},
            "http": {"addr": f"127.0.0.1:{self.port}", "relativeurls": True, "tls": {"certificate": pem, "key": pem}},
            "auth": {
                "token": {"realm": self.token_url, "service": name, "issuer": "test", "rootcertbundle": str(roots)}
            },
        }
        self.start(["docker-registry", "serve", self.write("config.yml", json.dumps(config))], self.port)
        trust = ssl.create_default_context(cadata=authority.pem)
        self._http = self.enter_context(
            httpx.Client(base_url=f"https://127.0.0.1:{self.port}", verify=trust, trust_env=False, timeout=60)
        )

    def call(self, method, repository, path, headers=(), **options):
        """A request straight to the registry, with all rights to the repository."""
        headers = {"Authorization": f"Bearer {self._token([f'repository:{repository}:pull,push'])}", **dict(headers)}
        url = path if path.startswith("/") else f"/v2/{repository}/{path}"
        return self._http.request(method, url, headers=headers, **options)

    def push_blob(self, repository, data, media_type=f"{OCI}.layer.v1.tar+gzip"):
        """Returns its descriptor."""
        digest = f"sha256:{hashlib.sha256(data).hexdigest()}"
        upload = self.call("POST", repository, "blobs/uploads/").raise_for_status().headers["Location"]
        self.call("PUT", repository, f"{upload}&digest={digest}", content=data).raise_for_status()
        return {"mediaType": media_type, "digest": digest, "size": len(data)}

    def push_manifest(self, repository, reference, manifest):
        """Returns its digest."""
        headers = {"Content-Type": manifest["mediaType"]}
        reply = self.call("PUT", repository, f"manifests/{reference}", headers, content=json.dumps(manifest))
        return reply.raise_for_status().headers["Docker-Content-Digest"]

    def push_image(self, repository, tag, config, layers):
        """`config` is JSON and each layer a gzipped tar, as bytes. Returns the manifest."""
        manifest = {
            "schemaVersion": 2,
            "mediaType": f"{OCI}.manifest.v1+json",
            "config": self.push_blob(repository, config, f"{OCI}.config.v1+json"),
            "layers": [self.push_blob(repository, layer) for layer in layers],
        }
        self.push_manifest(repository, tag, manifest)
        return manifest

    def tags(self, repository):
        return self.call("GET", repository, "tags/list").json().get("tags") or []

    def _answer(self, call):
        if call.headers["Authorization"] != "Basic " + base64.b64encode(f"{USER}:{PASSWORD}".encode()).decode():
            return call.reply('{"details": "incorrect username or password"}', 401)
        self.asked.append(scopes := parse_qs(call.query).get("scope", []))
        self.issued.append(token := self._token(scopes))
        call.reply(json.dumps({"token": token, "expires_in": 300}))

    def _token(self, scopes):
        parts = [scope.split(":") for scope in scopes]
        access = [{"type": kind, "name": name, "actions": actions.split(",")} for kind, name, actions in parts]
        now = int(time.time())
        claims = {"iss": "test", "sub": USER, "aud": self.name, "nbf": now - 60, "exp": now + 900, "access": access}
        certificate = base64.b64encode(x509.load_pem_x509_certificate(self._signer).public_bytes(Encoding.DER))
        key = load_pem_private_key(self._signer, None)
        return jwt.encode({**claims, "jti": uuid.uuid4().hex}, key, "ES256", {"x5c": [certificate.decode()]})
