import pytest

from tests.guest.hosted import hosted_agent
from tests.machines.fixtures import launcher, vm  # noqa: F401


@pytest.fixture(scope="module")
def hosted(tmp_path_factory):
    with hosted_agent(tmp_path_factory.mktemp("agent")) as hosted:
        hosted.guest.prepare("box")
        yield hosted


@pytest.fixture
def guest(hosted):
    return hosted.guest
