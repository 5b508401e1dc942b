"""The README's example, run word for word against any appliance."""

import json
import textwrap

from tests.upstreams import Authority, Upstream

KEY = "sk-example-7d41c09b"
SITE = """\
hosts: {{llm.corp.example: 127.0.0.1}}
trusted_cas:
  corp: |
{ca}
profiles:
  coding: {{allow: ["GET,POST {url}/v1/"]}}
secrets:
  llm-key: {{env: OPENAI_API_KEY, send_to: ["{url}/v1/"]}}
roles:
  coder: {{permissions: [tasks.submit], profiles: [coding], secrets: [llm-key], images: [base]}}
agents:
  ci-bot: {{role: coder}}
"""


def run_example(appliance):
    def fumehood(*arguments, **options):
        done = appliance.cli(*arguments, **options)
        assert done.returncode == 0, done.stderr.decode() + appliance.log
        return done.stdout.decode()

    authority = Authority()
    with Upstream(authority.context("llm.corp.example")) as llm:
        url = f"https://llm.corp.example:{llm.port}"
        (appliance.scratch / "site.yaml").write_text(SITE.format(ca=textwrap.indent(authority.pem, "    "), url=url))
        fumehood("apply", "site.yaml")
        fumehood("secret", "set", "llm-key", input=f"{KEY}\n".encode())
        token = fumehood("token", "create", "ci-bot").strip()
        run = ("run", "--profile", "coding")
        assert fumehood(*run, "--secret", "llm-key", "--", "curl", f"{url}/v1/models", token=token) == "ok"
        refusal = fumehood(*run, "--", "curl", "https://elsewhere.example/", token=token)

    assert [call.headers["Authorization"] for call in llm.requests] == [f"Bearer {KEY}"]
    assert "https://elsewhere.example: no rule allows it" in refusal
    assert "elsewhere.example" in fumehood("audit", token=token)
    events = [json.loads(line) for line in fumehood("audit", "--json", token=token).splitlines()]
    assert [(one["host"], one["verdict"], one["secrets"]) for one in events if one["kind"] == "egress.request"] == [
        ("llm.corp.example", "allowed", ["llm-key"]),
        ("elsewhere.example", "denied", []),
    ]
