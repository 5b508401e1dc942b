"""A pytest plugin: a real appliance. A test that is marked `vm` gets real VMs, and any other gets namespaces."""

import pytest

from tests.system.appliance import Appliance
from tests.system.service import Service


def pytest_generate_tests(metafunc):
    if "real_vms" in metafunc.fixturenames:
        marked = bool(metafunc.definition.get_closest_marker("vm"))
        metafunc.parametrize("real_vms", [marked], ids=[pytest.HIDDEN_PARAM], indirect=True, scope="module")


@pytest.fixture(scope="module")
def real_vms(request):
    """Whether the test is marked `vm`. The fixtures that depend on this are made again whenever it changes."""
    return request.param


@pytest.fixture(scope="session")
def appliance_with_vms():
    with Appliance(POOL_SIZE=2) as running:
        yield running


@pytest.fixture(scope="session")
def appliance_with_namespaces():
    with Appliance(real_vms=False, POOL_SIZE=2) as running:
        yield running


@pytest.fixture(scope="module")
def appliance(real_vms, request):
    """Shared by many tests. Give what you configure names of your own, and undo what acts on the whole site."""
    return request.getfixturevalue("appliance_with_vms" if real_vms else "appliance_with_namespaces")


@pytest.fixture(scope="module")
def service(appliance, request):
    """An HTTPS service that wants a key, under a name of the test file's own."""
    with Service(appliance, request.module.__name__.rpartition("test_")[2].replace("_", "-")) as running:
        yield running
