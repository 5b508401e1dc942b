"""On a large site a page reads only what it shows, and takes no write lock."""

import tracemalloc

import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext

from appliance.access.models import Account
from appliance.audit import tallies
from appliance.egress.models import Profile
from tests.console.support import work_of

pytestmark = pytest.mark.slow

TASKS = 60
MOST_BYTES = 8 << 20  # Reading the commands of one page of tasks would take 47 MiB.
PAGES = (
    *("tasks/", "tasks/?q=absent", "tasks/?owner=bot&state=queued", "tasks/_new/", "sandboxes/", "sandboxes/_new/"),
    *("secrets/", "secrets/llm-key/", "secrets/llm-key/edit/", "secrets/llm-key/delete/"),
    *("roles/", "roles/coder/", "roles/coder/edit/", "roles/coder/delete/", "users/", "users/admin/", "users/_new/"),
    *("images/", "images/base/remove/", "settings/", "settings/mirrors/", "settings/lockdown/", "settings/file/"),
    *("account/", "agents/ci-bot/suspend/", "agents/ci-bot/delete/"),
)


@pytest.fixture
def large_site(agent, coder, base_image):
    Profile.objects.create(name="shared", allow=[f"https://host-{number}.corp.example" for number in range(5000)])
    own = [Profile(name=f"team-{n}", include=["shared"], allow=[f"https://team-{n}.example"]) for n in range(200)]
    Profile.objects.bulk_create(own)
    Account.objects.bulk_create(Account(name=f"bot-{number}", kind="agent", role=coder) for number in range(1000))
    for _ in range(TASKS):
        work_of(agent, state="queued", command=["echo", *["x" * 120_000] * 8])
    tallies.catch_up()


def test_a_page_takes_little_memory_and_writes_nothing(console, large_site):
    findings = {}
    for address in PAGES:
        tracemalloc.start()
        try:
            with CaptureQueriesContext(connection) as queries:
                page = console.get(address)
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
        asked = [one["sql"] for one in queries if "django_session" not in one["sql"]]
        writes = [sql for sql in asked if sql.startswith(("INSERT", "UPDATE", "DELETE"))]
        if page.status_code != 200 or peak > MOST_BYTES or writes or len(asked) > 30:
            findings[address] = (page.status_code, peak, len(asked), writes)
    assert not findings
