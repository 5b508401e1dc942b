import pytest
from django.core.cache import cache

from tests.console.support import Console


@pytest.fixture(autouse=True)
def no_earlier_guesses():
    cache.clear()


@pytest.fixture
def console(admin, gateway_keys):
    """The admin's."""
    return Console(admin)


@pytest.fixture
def base_image(db):
    from appliance.sandboxes.models import Image

    return Image.objects.create(name="base", digest="sha256:" + "a" * 64, size=200 << 20)
