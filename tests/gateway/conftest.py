import logging
import ssl

import pytest

from appliance.gateway.keys import Keys
from appliance.layout import Layout
from tests.gateway.rig import KEY, Rig
from tests.upstreams import Authority


@pytest.fixture(scope="package")
def layout(tmp_path_factory):
    return Layout(tmp_path_factory.mktemp("gateway"))


@pytest.fixture(scope="package")
def keys(layout):
    return Keys.load_or_create(layout)


@pytest.fixture
def make_rig(keys, layout, caplog, monkeypatch, tmp_path):
    """Starts a gateway with the given limits. Afterwards no log or event may hold the secret, or a traceback."""
    caplog.set_level(logging.DEBUG, "appliance.gateway")
    # Stands in for the system's roots, which are slow to load.
    system = Authority("Example Public Root")
    (tmp_path / "roots.pem").write_text(system.pem)
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "roots.pem"))
    rigs = []

    def make(**limits):
        trust = ssl.create_default_context(cafile=layout.ca_certificate)
        trust.verify_flags |= ssl.VERIFY_X509_STRICT  # as Python 3.13 does by default
        rigs.append(Rig(keys, Authority(), trust, **limits))
        rigs[-1].system_ca = system
        return rigs[-1]

    yield make
    for rig in rigs:
        rig.stop()
        rig.close()
        assert KEY not in repr(rig.events)
    records = caplog.get_records("call") + caplog.records
    assert not [record.getMessage() for record in records if record.exc_info or KEY in record.getMessage()]


@pytest.fixture
def rig(make_rig):
    return make_rig()
