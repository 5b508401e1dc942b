"""The example and a sandbox's life on real Firecracker, with the launcher as root and the others as other users."""

import pytest

from tests.kvmhost.suites import Suite

pytestmark = [pytest.mark.firecracker, pytest.mark.slow, pytest.mark.timeout(1500)]

SUITE = Suite("tests/system/under_firecracker.py")


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    return SUITE.run(tmp_path_factory.mktemp("firecracker"))


@pytest.mark.parametrize("name", SUITE.names)
def test_under_firecracker(report, name):
    report.check(name)
