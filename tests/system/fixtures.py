"""A pytest plugin: a real appliance. Tests that use one are marked `vm`."""

import pytest

from tests.system.appliance import Appliance


@pytest.fixture(scope="session")
def appliance():
    """Shared by many tests. Give what you configure names of your own, and undo what acts on the whole site."""
    with Appliance() as running:
        yield running
