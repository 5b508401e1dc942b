"""Runs the release whose tree is the current folder as a site would, and keeps what it stored in the folder given.

It writes data.tar.gz, site.backup, and facts.json with what a test must find in them. All their keys and passwords
are made up for it. Nothing in them expires: the tokens have no end, and retention is a hundred years.
"""

import base64
import json
import re
import sys
import tarfile
from datetime import UTC, datetime, timedelta
from pathlib import Path

import httpx
from django_otp.oath import totp

from appliance.cli.host import setup_django
from tests.images.archives import entry, saved, tar
from tests.machines.launchers import eventually
from tests.system.appliance import Api, Appliance
from tests.system.service import Service
from tests.upstreams import Server

# A sealed value opens only for the address that it was sealed for, so this one cannot be chosen by each test.
VAULT = "https://vault.corp.example:18443"
SECRETS = {
    "bearer-key": ("bearer", "made-up-bearer-value"),
    "basic-login": ("basic:robot", "made-up pässword"),
    "header-key": ("header:X-Api-Key", "made-up-header-value"),
}
SITE = {
    "retention": {"output_days": 36_500, "audit_days": 36_500},
    "secrets": {name: {"auth": auth, "send_to": [f"{VAULT}/{name}/"]} for name, (auth, _) in SECRETS.items()},
    "profiles": {
        "vault": {"allow": [f"GET {VAULT}/"]},
        "coding": {"include": ["vault"], "deny": [f"{VAULT}/private/"], "env": {"TEAM": "platform"}},
    },
    "roles": {
        "coder": {
            "permissions": ["tasks.submit", "sandboxes.create"],
            "profiles": ["coding"],
            "secrets": list(SECRETS),
            "images": "*",
            "limits": {"timeout": 1800},
        }
    },
    "users": {"alice": {"role": "operator"}, "bob": {"role": "auditor"}},
    "agents": {"ci-bot": {"role": "coder"}},
}
PASSPHRASE = "a made-up passphrase"
KEPT = ("db", "checkpoints", "archive", "keys", "public", "web", "outputs", "images", "admin.password", "admin.token")


def archive_old_events(layout):
    """Begins the trail 500 days ago, and retires that stretch as the worker and the gateway would."""
    layout.create()
    setup_django(layout)
    from django.core.management import call_command
    from django.db import connection

    from appliance.audit import chain, retention
    from appliance.audit.checkpoints import Signer
    from appliance.gateway.keys import Keys

    call_command("migrate", verbosity=0, skip_checks=True)
    signer, then = Signer(layout, Keys.load_or_create(layout).checkpoint), datetime.now(UTC) - timedelta(days=500)
    chain.append([{"kind": "signin.failed", "severity": "warning", "actor": "admin"}] * 5, now=then)
    signer.tick(then)
    retention.prune_events()
    signer.tick()
    archived = retention.prune_events()
    connection.close()
    return archived


def enrol(url, name, password):
    """Sets up an authenticator in the console, and returns its key and a recovery code."""
    with httpx.Client(base_url=f"{url}/console/", timeout=60) as browser:

        def submit(address, **fields):
            return browser.post(address, data={"csrfmiddlewaretoken": browser.cookies["fumehood_csrf"], **fields})

        browser.get("sign-in/")
        submit("sign-in/", username=name, password=password)
        key = re.search(r"([A-Z2-7]{4} ){7}[A-Z2-7]{4}", browser.get("account/authenticator/").text)[0].replace(" ", "")
        page = submit("account/authenticator/", password=password, code=f"{totp(base64.b32decode(key)):06}").text
        return {"key": key, "recovery_code": re.search(r"\b\w{4}-\w{4}-\w{4}\b", page)[0]}


def use(appliance):
    admin = appliance.admin
    appliance.apply(SITE)
    for name, (_, value) in SECRETS.items():
        appliance.set_secret(name, value)
    passwords = {name: admin.post(f"users/{name}/password/")["password"] for name in SITE["users"]}
    token, revoked = (admin.post("tokens/", {"account": "ci-bot"}) for _ in range(2))
    admin.post(f"tokens/{revoked['id']}/revoke/")

    agent = Api(appliance.url, token["token"])
    script = "echo 'héllo'; echo careful >&2; mkdir -p out; echo 42 >out/answer.txt; curl -s https://unlisted.example/"
    tasks = [agent.run(f"{script} >/dev/null", profile="coding", artifacts=["out/*"]), agent.run("exit 3")]
    assert [one.state for one in tasks] == ["succeeded", "failed"], tasks
    (artifact,) = agent.pages(f"tasks/{tasks[0].id}/artifacts/")
    with Service(appliance, "recorded") as service:
        assert service.agent.run(["curl", "--silent", service.url]).state == "succeeded"
    (appliance.scratch / "tool.tar").write_bytes(saved(tar(entry("srv/data", b"from an image\n")), Env=["TOOL=1"]))
    imported = appliance.cli("image", "import", "tool", "tool.tar")
    assert imported.returncode == 0, imported.stderr
    return {
        "passwords": passwords,
        "authenticators": {"alice": enrol(appliance.url, "alice", passwords["alice"])},
        "token": token["token"],
        "revoked_token": revoked["token"],
        "tasks": [{"task": one.task, "stdout": one.stdout, "stderr": one.stderr} for one in tasks],
        "artifact": {"task": tasks[0].id, "name": artifact["path"], "content": "42\n"},
        "image": admin.get("images/tool/"),
        "denials": list(admin.pages("denials/")),
    }


def forward_some(appliance):
    """Leaves a SIEM's cursor in the middle of the trail."""
    from appliance.audit import chain, forwarding

    with Server(lambda sock: sock.makefile("rb").read()) as siem:
        appliance.apply({"siem": {"host": "127.0.0.1", "port": siem.port, "tls": False}})
        eventually(lambda: forwarding.status().sent_through == chain.head())
        exported = appliance.admin.request("GET", "site/export/").text
        events = appliance.admin.events()
        appliance.stop()
    chain.record("drain.lifted", actor="system")
    return {"siem": {"port": siem.port, "sent_through": forwarding.status().sent_through}, "site": exported}, events


def keep(appliance, image, folder):
    from django.db import connection

    layout = appliance.layout
    for path in layout.images.glob("*.squashfs"):
        if path.stem not in image["digest"]:  # `base` comes with each release.
            path.unlink()
    (appliance.scratch / "passphrase").write_text(PASSPHRASE)
    done = appliance.cli("backup", "site.backup", "--passphrase-file", "passphrase", "--outputs", "--images")
    assert done.returncode == 0, done.stderr
    (folder / "site.backup").write_bytes((appliance.scratch / "site.backup").read_bytes())
    connection.close()

    def plain(member):
        member.uid, member.gid, member.uname, member.gname = 0, 0, "", ""
        return None if member.name.startswith("images/guest") else member

    with tarfile.open(folder / "data.tar.gz", "w:gz") as archive:
        for name in KEPT:
            archive.add(layout.root / name, name, filter=plain)


def main(folder):
    appliance = Appliance(cold=True, RUNTIME="qemu")
    facts = {"archived": archive_old_events(appliance.layout), "passphrase": PASSPHRASE, "vault": VAULT}
    with appliance:
        facts |= use(appliance)
        forwarded, events = forward_some(appliance)
        keep(appliance, facts["image"], folder)
    facts |= forwarded | {"secrets": SECRETS, "events": events}
    lines = [f"{json.dumps(name)}: {json.dumps(value)}" for name, value in facts.items()]
    (folder / "facts.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
