"""A pytest plugin: a real appliance. Tests that use one are marked `vm`."""

import pytest

from tests.system.appliance import Appliance
from tests.system.service import Service


@pytest.fixture(scope="session")
def appliance():
    """Shared by many tests. Give what you configure names of your own, and undo what acts on the whole site."""
    with Appliance(POOL_SIZE=2) as running:
        yield running


@pytest.fixture(scope="module")
def service(appliance, request):
    """An HTTPS service that wants a key, under a name of the test file's own."""
    with Service(appliance, request.module.__name__.rpartition("test_")[2].replace("_", "-")) as running:
        yield running
