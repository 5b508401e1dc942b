"""Squid with Basic authentication. Only it knows the names under outside.example, and it passes nothing else on."""

import os
import shutil
import subprocess

from tests.upstreams.programs import Program, free_ports

USER, PASSWORD = "svc-agents", "pr0xy-4be19d7c02"
NAMES = [f"{name}.outside.example" for name in ("api", "git", "pypi", "db")]

_CONFIG = """
http_port 127.0.0.1:{port}
https_port 127.0.0.1:{tls_port} tls-cert={folder}/server.pem
auth_param basic program /usr/lib/squid/basic_ncsa_auth {folder}/passwords
auth_param basic children 1
acl known proxy_auth REQUIRED
acl outside dstdomain -n {names}
http_access deny !known
http_access allow outside
http_access deny all
half_closed_clients on
hosts_file {folder}/hosts
dns_nameservers 127.0.0.1
visible_hostname localhost
cache deny all
access_log stdio:{folder}/access.log
buffered_logs off
cache_log {folder}/cache.log
pid_filename none
netdb_filename none
pinger_enable off
shutdown_lifetime 0 seconds
"""


class Squid(Program):
    name = "proxy.corp.example"

    def __init__(self, authority):
        super().__init__()
        self.port, tls_port = free_ports(2)
        self.url, self.tls_url = f"http://{self.name}:{self.port}", f"https://{self.name}:{tls_port}"
        self.secret = {"auth": f"basic:{USER}", "send_to": [self.url, self.tls_url]}
        hashed = subprocess.check_output(["openssl", "passwd", "-apr1", PASSWORD], text=True)
        self.write("passwords", f"{USER}:{hashed}")
        self.write("hosts", f"127.0.0.1 localhost {' '.join(NAMES)}\n")
        self.write("server.pem", authority.issue(self.name))
        config = _CONFIG.format(folder=self.folder, port=self.port, tls_port=tls_port, names=" ".join(NAMES))
        self.write("conf", config)
        if os.geteuid() == 0:  # Squid gives up root.
            for path in (self.folder, *self.folder.iterdir()):
                shutil.chown(path, "proxy")
        self.start(["/usr/sbin/squid", "-N", "-n", f"test{self.port}", "-f", self.folder / "conf"], tls_port)

    def stop(self):
        self.process.terminate()
        self.process.wait()

    @property
    def passed(self):
        """Its access log."""
        return (self.folder / "access.log").read_text()
