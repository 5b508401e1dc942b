"""Mirrors make the `registries` profile, bring their secrets, and configure the guest."""

import configparser
import tomllib

import pytest

from appliance.egress import grants, profiles, secrets
from appliance.errors import Invalid
from appliance.site import sections

MIRRORS = {
    "pip": {"url": "http://Mirror.example:8081/python/simple", "secret": "login"},
    "npm": {"url": "https://mirror.example/node/", "allow": ["get tarballs.example"]},
    "apt": {"url": "http://mirror.example/debian/"},
}


@pytest.fixture(autouse=True)
def mirrors(admin, gateway_keys):
    secrets.save(admin, "login", {"auth": "basic:me", "send_to": ["http://mirror.example:8081"]})
    sections.save(admin, "mirrors", MIRRORS)
    profiles.save(admin, "coding", {"include": ["registries"], "env": {"NPM_CONFIG_AUDIT": "true"}})


def test_the_rules_are_read_only_and_cover_the_folder_above_the_index():
    assert {rule.text for rule in grants.profile("registries").compiled.allow} == {
        "GET,HEAD http://mirror.example:8081/python",
        "GET,HEAD https://mirror.example/node",
        "GET https://tarballs.example",
        "GET,HEAD http://mirror.example/debian",
    }


def test_a_mirrors_secret_comes_with_the_profile_once_it_has_a_value(admin):
    assert grants.secrets(grants.check("coding", []), []) == []
    secrets.set_value(admin, "login", "password")
    assert [secret.name for secret in grants.secrets(grants.profile("coding"), [])] == ["login"]
    assert grants.secrets(grants.profile("public"), []) == []


def test_only_guests_with_the_profile_are_configured():
    effective = grants.profile("coding")
    pip = configparser.ConfigParser()
    pip.read_string(effective.files["/etc/pip.conf"])
    assert pip["global"]["index-url"] == "http://mirror.example:8081/python/simple/"
    assert pip["global"]["trusted-host"] == "mirror.example:8081"
    assert tomllib.loads(effective.files["/etc/uv/uv.toml"])["index"][0]["url"] == pip["global"]["index-url"]
    assert effective.env["NPM_CONFIG_REGISTRY"] == "https://mirror.example/node/"
    assert effective.env["NPM_CONFIG_AUDIT"] == "true"
    assert effective.files["/etc/apt/sources.list.d/debian.sources"] == (
        "Types: deb\nURIs: http://mirror.example/debian/\nSuites: trixie\nComponents: main\n"
    )
    assert (grants.profile("public").files, grants.profile("public").env) == ({}, {})


def test_devpis_files_and_further_rules_are_read_only_too(admin):
    pip = {"url": "https://m.example/root/main/+simple/", "allow": ["files.example"]}
    sections.save(admin, "mirrors", {"pip": pip})
    assert [rule.text for rule in grants.profile("registries").compiled.allow] == [
        "GET,HEAD https://m.example/root/main",
        "GET,HEAD https://files.example",
    ]


def test_a_flat_apt_repository_with_its_own_key(admin):
    key = "-----BEGIN PGP PUBLIC KEY BLOCK-----\n\nabc\n-----END PGP PUBLIC KEY BLOCK-----\n"
    sections.save(admin, "mirrors", {"apt": {**MIRRORS["apt"], "suites": ["./"], "signed_by": key}})
    assert (
        grants.profile("registries")
        .files["/etc/apt/sources.list.d/debian.sources"]
        .endswith(
            "Suites: /\nSigned-By:\n -----BEGIN PGP PUBLIC KEY BLOCK-----\n .\n abc\n"
            " -----END PGP PUBLIC KEY BLOCK-----\n"
        )
    )


@pytest.mark.parametrize(
    "url",
    [
        "mirror.example",
        "https://*",
        "tcp://m.example:1",
        "https://m.example/\nextra-index-url=x",
        "https://m.example/?a",
    ],
)
def test_a_url_that_is_not_one_folder_is_refused(admin, url):
    with pytest.raises(Invalid, match=r"pip\.url"):
        sections.save(admin, "mirrors", {"pip": {"url": url}})
