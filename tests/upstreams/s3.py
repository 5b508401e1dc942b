"""SeaweedFS as an S3 server that checks every signature, behind TLS."""

import json

from tests.conda_forge import installed
from tests.upstreams.programs import Program, free_ports

KEY_ID, SECRET_KEY = "AKIAEXAMPLE0KEY0ID00", "wJalr/K7MDENG+bPxRfiCY7c1e9a40EXAMPLEKEY"


class S3(Program):
    def __init__(self, authority, name="s3.corp.example"):
        weed = installed("seaweedfs=4.18") / "bin/weed"
        super().__init__()
        flags = [f"{part}.port{kind}" for part in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")]
        ports = dict(zip(flags, free_ports(len(flags)), strict=True))
        self.name, self.port = name, ports["s3.port"]
        self.url = f"https://{name}:{self.port}"
        self.secret = {"auth": f"aws:{KEY_ID}", "region": "site-1", "service": "s3", "send_to": [self.url]}
        key = {"accessKey": KEY_ID, "secretKey": SECRET_KEY}
        identity = {"name": "agents", "credentials": [key], "actions": ["Admin", "Read", "Write", "List"]}
        pem = self.write("server.pem", authority.issue(name))
        options = {
            **ports,
            "dir": self.folder,
            "ip": "127.0.0.1",
            "master.telemetry": "false",
            "master.peers": "none",
            "master.volumeSizeLimitMB": 256,
            "volume.max": 100,
            "volume.minFreeSpace": 0,
            "s3.port.iceberg": 0,
            "s3.config": self.write("s3.json", json.dumps({"identities": [identity]})),
            "s3.cert.file": pem,
            "s3.key.file": pem,
            "s3.localSocket": self.folder / "s3.sock",
            "filer.localSocket": self.folder / "filer.sock",
        }
        self.start([weed, "server", "-s3", *(f"-{flag}={value}" for flag, value in options.items())], self.port)
