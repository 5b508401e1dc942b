import pytest

from tests.audit.support import layout, signer  # noqa: F401


@pytest.fixture(autouse=True)
def _own_ledger(layout):  # noqa: F811
    """No test sees another's checkpoints or anchor."""
