"""A signing key, a clean ledger and made-up requests, for the tests of the trail."""

import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat
from django.db import connection

from appliance.audit.checkpoints import Signer
from appliance.layout import Layout


def make_signer(layout):
    key = Ed25519PrivateKey.generate()
    layout.checkpoint_public_key.write_bytes(
        key.public_key().public_bytes(Encoding.PEM, PublicFormat.SubjectPublicKeyInfo)
    )
    return Signer(layout, key)


def request(host="api.corp.example", **fields):
    return {
        "kind": "egress.request",
        "actor": "bot",
        "task": "a" * 20,
        "profile": "coding",
        "verdict": "allowed",
        "method": "GET",
        "scheme": "https",
        "host": host,
        "port": 443,
        "path": "/",
        **fields,
    }


def denial(host="elsewhere.example", **fields):
    return request(host, **{"verdict": "denied", "reason": "not_allowed", **fields})


def sql(statement, *values):
    with connection.cursor() as cursor:
        cursor.execute(statement, values)


@pytest.fixture
def layout(db, settings, tmp_path):
    settings.LAYOUT = Layout(tmp_path / "data")
    settings.LAYOUT.create()
    return settings.LAYOUT


@pytest.fixture
def signer(layout):
    return make_signer(layout)
