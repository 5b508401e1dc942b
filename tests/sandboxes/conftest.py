import pytest


@pytest.fixture(autouse=True)
def base_image(request):
    if request.node.get_closest_marker("django_db"):
        from appliance.sandboxes.models import Image

        request.getfixturevalue("db")
        return Image.objects.create(name="base", digest="sha256:" + "0" * 64, size=1)
    return None


@pytest.fixture
def worker(monkeypatch):
    from tests.sandboxes.worker import Worker

    return Worker(monkeypatch)
