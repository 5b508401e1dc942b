"""The mirrors for Maven, Go, Cargo, conda and Hugging Face, as site.yaml and the console give them."""

import tomllib
from xml.etree import ElementTree

import pytest
import yaml

from appliance.egress import grants, secrets
from appliance.errors import Invalid
from appliance.site import sections
from tests.console.support import Console

ORIGIN = "https://m.example"
MIRRORS = {
    "maven": {"url": f"{ORIGIN}/maven/", "secret": "login"},
    "go": {"url": f"{ORIGIN}/go/"},
    "cargo": {"url": f"{ORIGIN}/cargo/index/", "secret": "login"},
    "conda": {"url": f"{ORIGIN}/conda/", "channels": ["conda-forge", "corp/stable"]},
    "huggingface": {"url": f"{ORIGIN}/hub/", "allow": ["GET,HEAD https://blobs.example"]},
}


@pytest.fixture
def save(admin, gateway_keys):
    """Saves these mirrors, and returns the profile `registries`."""
    secrets.save(admin, "login", {"auth": "basic:me", "send_to": [ORIGIN]})

    def save(**mirrors):
        sections.save(admin, "mirrors", mirrors)
        return grants.profile("registries")

    return save


def test_each_is_read_only_and_cargos_covers_the_crates_beside_its_index(save):
    assert {rule.text for rule in save(**MIRRORS).compiled.allow} == {
        *(f"GET,HEAD {ORIGIN}/{folder}" for folder in ("maven", "go", "cargo", "conda", "hub")),
        "GET,HEAD https://blobs.example",
    }


def test_each_client_is_pointed_at_its_mirror(save):
    profile = save(**MIRRORS)
    maven = ElementTree.fromstring(profile.files["/etc/fumehood/maven-settings.xml"])
    assert maven.findtext("mirrors/mirror/url") == f"{ORIGIN}/maven/"
    assert f"new URI('{ORIGIN}/maven/')" in profile.files["~/.gradle/init.d/fumehood.gradle"]
    assert (profile.env["GOPROXY"], profile.env["HF_ENDPOINT"]) == (f"{ORIGIN}/go", f"{ORIGIN}/hub")
    cargo = tomllib.loads(profile.files["/.cargo/config.toml"])
    assert cargo["registries"][cargo["source"]["crates-io"]["replace-with"]]["index"] == f"sparse+{ORIGIN}/cargo/index/"
    conda = yaml.safe_load(profile.files["/etc/conda/.condarc"])
    assert conda["default_channels"] == [f"{ORIGIN}/conda/conda-forge", f"{ORIGIN}/conda/corp/stable"]


def test_a_url_stays_text_in_mavens_xml_and_gradles_script(save):
    files = save(maven={"url": f"{ORIGIN}/r&d's/"}).files
    maven = ElementTree.fromstring(files["/etc/fumehood/maven-settings.xml"])
    assert maven.findtext("mirrors/mirror/url") == f"{ORIGIN}/r&d's/"
    assert rf"new URI('{ORIGIN}/r&d\'s/')" in files["~/.gradle/init.d/fumehood.gradle"]


def test_cargos_url_may_be_copied_from_its_own_configuration(save):
    save(cargo={"url": " sparse+https://M.example/cargo/index "})
    assert sections.read("mirrors") == {"cargo": {"url": f"{ORIGIN}/cargo/index/"}}


@pytest.mark.parametrize(
    ("kind", "mirror", "said"),
    [
        ("go", {"url": f"{ORIGIN}/go,direct"}, "leave out `direct`"),
        ("conda", {"url": f"{ORIGIN}/conda/conda-forge/"}, "the folder above the channels"),
        ("conda", {"url": f"{ORIGIN}/conda/", "channels": ["https://other.example/c"]}, "the name of a channel"),
        ("conda", {"url": f"{ORIGIN}/conda/", "channels": ["../other"]}, "the name of a channel"),
        ("maven", {"url": "https://me:pw@m.example/maven/"}, "cannot carry a login"),
        ("maven", {"url": f"{ORIGIN}/maven/", "channels": ["main"]}, "channels"),
    ],
)
def test_what_cannot_work_is_refused_with_its_cause_and_loses_nothing(save, kind, mirror, said):
    save(**MIRRORS)
    with pytest.raises(Invalid, match=said):
        save(**{kind: mirror})
    assert sections.read("mirrors") == MIRRORS


def test_the_console_saves_each_kind_and_puts_an_error_at_its_field(save, admin):
    console, address = Console(admin), "settings/mirrors/"
    typed = {f"{kind}_url": mirror["url"] for kind, mirror in MIRRORS.items()}
    typed |= {"maven_secret": "login", "cargo_secret": "login", "huggingface_allow": "blobs.example\r\n"}
    console.post(address, **console.fields(address) | typed | {"conda_channels": "conda-forge, corp/stable"})
    assert sections.read("mirrors") == MIRRORS

    for field, text in (("go_url", f"{ORIGIN}/go,direct"), ("conda_channels", "fine ../other")):
        form = console.post(address, **console.fields(address) | {field: text}).context["form"]
        assert list(form.errors) == [field] and form[field].value() == text

    assert console.post(address, **console.fields(address) | {"go_url": ""}).status_code == 302
    assert sections.read("mirrors") == {kind: mirror for kind, mirror in MIRRORS.items() if kind != "go"}
