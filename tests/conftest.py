import os
import sys

import pytest

pytest_plugins = ["tests.accounts", "tests.system.fixtures"]

# Many containers set this. The tests start hundreds of Python processes, and each would compile the project again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False


@pytest.fixture(scope="session")
def django_db_modify_db_settings():
    """Each test process has a data folder of its own, where the programs that it starts must find the database."""


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    """Files with the longest tests go first, so that the two test processes end at about the same time."""

    def weight(item):
        return 2 * bool(item.get_closest_marker("firecracker")) + bool(item.get_closest_marker("vm"))

    heaviest = {}
    for item in items:
        heaviest[item.path] = max(heaviest.get(item.path, 0), weight(item))
    items.sort(key=lambda item: -heaviest[item.path])
