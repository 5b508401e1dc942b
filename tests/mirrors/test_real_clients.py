"""Each package manager, in a sandbox and with no flags, fetches from a mirror whose login only the gateway has."""

import json
import shlex
from types import SimpleNamespace

import pytest

from tests.conda_forge import IN_GUEST, packed
from tests.mirrors import packages
from tests.system.appliance import Appliance
from tests.upstreams import Authority, Upstream, repositories

pytestmark = [pytest.mark.extended, pytest.mark.slow, pytest.mark.timeout(1800)]

PASSWORD = "mirror-6b1d94e07a"
JAVA = (("gradle=9", "maven=3.9", "openjdk=21"), ("bin", "lib/jvm", "lib/libz.*", "opt/maven", "share/gradle-*"))
GO = (("go-nocgo=1",), ("bin", "go"))
RUST = (("rust=1",), ("bin/cargo", "bin/rustc", "lib/*.so*", "lib/rustlib/*/lib"))
PYTHON = (("conda", "micromamba", "huggingface_hub"), ("bin", "lib", "ssl", "conda-meta"))


@pytest.fixture(scope="module")
def site():
    ca, files = Authority(), {}
    handler = repositories.behind_login("agents", PASSWORD, packages.serve(files))
    with Upstream(ca.context("mirror.corp.example"), handler) as mirror, Appliance(real_vms=False) as appliance:
        origin = f"https://mirror.corp.example:{mirror.port}"
        files |= packages.maven("/maven") | packages.go("/go") | packages.cargo("/cargo", origin)
        files |= packages.conda("/conda") | packages.huggingface("/hub")
        folders = {"maven": "maven", "go": "go", "cargo": "cargo/index", "conda": "conda", "huggingface": "hub"}
        appliance.apply(
            {
                "hosts": {"mirror.corp.example": "127.0.0.1"},
                "trusted_cas": {"corp": ca.pem},
                "secrets": {"login": {"auth": "basic:agents", "send_to": [origin]}},
                "mirrors": {kind: {"url": f"{origin}/{path}", "secret": "login"} for kind, path in folders.items()},
            }
        )
        appliance.set_secret("login", PASSWORD)
        yield SimpleNamespace(appliance=appliance, agent=appliance.agent("coder"))
        assert PASSWORD not in json.dumps(appliance.admin.events()) + appliance.log


@pytest.fixture
def run(site):
    """Runs a script in a new sandbox that has these tools and files, and returns what it printed."""
    agent = site.agent
    sandbox = agent.sandbox(profile="registries", timeout=1800)

    def run(tools, script, files=()):
        with packed(*tools).open("rb") as archive:
            upload = {"params": {"path": IN_GUEST, "tar": "true"}, "content": archive, "timeout": 600}
            agent.http.put(f"{site.appliance.url}/api/v1/sandboxes/{sandbox}/files/", **upload).raise_for_status()
        written = [f"printf %s {shlex.quote(text)} > {name}" for name, text in dict(files).items()]
        lines = ["set -e", f"PATH={IN_GUEST}/bin:$PATH", "mkdir ~/app", "cd ~/app", *written, script]
        result = agent.execute(sandbox, "\n".join(lines), timeout=900)
        assert result["exit_code"] == 0, result["stdout"] + result["stderr"]

        pattern = f"'{PASSWORD[:-1]}[{PASSWORD[-1]}]'"  # The command itself goes into the trail.
        search = f"env | grep {pattern}; sudo grep -rsl --exclude-dir=tools {pattern} /etc /.cargo /home /root"
        assert agent.execute(sandbox, search)["stdout"] == ""
        assert site.appliance.admin.events(sandbox=sandbox, verdict="allowed", secret="login")
        assert site.appliance.admin.events(sandbox=sandbox, verdict="denied") == []
        return result["stdout"]

    yield run
    agent.delete(f"sandboxes/{sandbox}/")


# A Java that is in the image trusts the gateway from the start. This one arrives after the start.
TRUST = f"""
export JAVA_HOME={IN_GUEST}/lib/jvm
keytool -importcert -noprompt -cacerts -storepass changeit -file /usr/local/share/ca-certificates/fumehood.crt
"""


def test_maven(run):
    def named(name):
        return f"<groupId>example.corp</groupId><artifactId>{name}</artifactId><version>1.0</version>"

    # An extension is a jar that Maven fetches without needing any plugin.
    needs = f"<parent>{named('parent')}</parent><build><extensions><extension>{named('greeter')}</extension>"
    project = {"pom.xml": packages.pom("app", f"{needs}</extensions></build>")}
    script = "mvn validate; unzip -p ~/.m2/repository/example/corp/greeter/1.0/greeter-1.0.jar greeting.txt"
    assert run(JAVA, TRUST + script, project).endswith("hello from maven")


GRADLE_BUILD = """
plugins { id 'example.corp' version '1.0' }
%s
def wanted = configurations.create('wanted')
dependencies.add('wanted', 'example.corp:greeter:1.0')
tasks.register('greet') { doLast { println zipTree(wanted.singleFile).matching { include '*.txt' }.singleFile.text } }
"""


def test_gradle_with_repositories_in_the_build_or_in_the_settings(run):
    declared = "repositories { mavenCentral() }"
    project = {
        "settings.gradle": "",
        "build.gradle": GRADLE_BUILD % declared,
        "second.settings": f"dependencyResolutionManagement {{ {declared} }}",
        "second.build": GRADLE_BUILD % "",
    }
    script = """
        gradle greet
        mv second.settings settings.gradle; mv second.build build.gradle
        gradle greet
    """
    assert run(JAVA, TRUST + script, project).count("hello from maven") == 2


def test_go(run):
    main = 'package main\n\nimport "corp.example/greeter"\n\nfunc main() { println(greeter.Text) }\n'
    script = "go mod init app; go mod tidy; go run . 2>&1"
    assert run(GO, script, {"main.go": main}) == "hello from go\n"


def test_cargo(run):
    """`cargo install` ignores a project's configuration. It has fetched the crate when it finds no program in it."""
    script = """
        CARGO_HOME=/tmp/elsewhere cargo install greeter 2>&1 | grep -o 'nothing to install'
        cargo init --lib; cargo add greeter; echo 'pub use greeter::TEXT;' > src/lib.rs; cargo build
        grep -h ^description ~/.cargo/registry/src/*/greeter-1.0.0/Cargo.toml
    """
    assert run(RUST, script) == 'nothing to install\ndescription = "hello from cargo"\n'


@pytest.mark.parametrize("client", ["conda", "micromamba"])
def test_conda(run, client):
    script = f"{client} create --yes --prefix ~/made greeter; cat ~/made/greeting.txt"
    assert run(PYTHON, script).endswith("hello from conda")


def test_huggingface(run):
    script = """
        hf download corp/greeter --local-dir model >&2; cat model/greeting.txt
        cat $(python -c 'import huggingface_hub as hub; print(hub.hf_hub_download("corp/greeter", "greeting.txt"))')
    """
    assert run(PYTHON, script) == "hello from huggingface" * 2
