"""The routes of configuration objects: pages, round trips and versions."""

import pytest

from appliance.audit.models import Event
from appliance.site.apply import apply
from webui.api.reading import source


@pytest.mark.parametrize(
    "route", ["profiles/coding/", "secrets/llm-key/", "roles/coder/", "agents/ci-bot/", "users/admin/"]
)
def test_what_was_read_can_be_sent_back_once(api, admin, agent, route):
    client = api(admin)
    read = client.get(route).json()
    assert client.put(route, read).json() == read
    changed = client.patch(route, {"description": "first"}).json()
    assert changed == {
        **read,
        "description": "first",
        "version": read["version"] + 1,
        "updated_at": changed["updated_at"],
    }
    assert client.put(route, {**read, "description": "second"}).status_code == 409
    assert client.delete(route, version=read["version"]).status_code == 409
    assert (
        client.post(f"{route.partition('/')[0]}/", {k: v for k, v in read.items() if k != "version"}).status_code == 409
    )
    assert client.get(route).json() == changed


def test_a_section_is_replaced_only_from_its_current_version(api, admin):
    client = api(admin)
    read = client.get("site/hosts/").json()
    saved = client.put("site/hosts/", {**read, "value": {"A.example.": "10.0.0.1"}}).json()
    assert saved["value"] == {"a.example": "10.0.0.1"}
    assert client.put("site/hosts/", read).status_code == 409
    assert client.put("site/hosts/", {**saved, "value": {}}).json() == read
    assert Event.objects.latest("id").detail == {"action": "changed", "before": saved["value"], "after": {}}


@pytest.mark.parametrize(("route", "key"), [("agents/", "name"), ("tokens/", "id")])
def test_pages_give_everything_once_at_a_fixed_cost(api, admin, django_assert_max_num_queries, route, key):
    apply(admin, ("agents:\n" + "".join(f"  bot{n}: {{role: auditor}}\n" for n in range(9))).encode())
    client = api(admin)
    for n in range(8):
        client.post("tokens/", {"account": f"bot{n}"})
    seen, following = [], f"{route}?limit=3"
    while following:
        with django_assert_max_num_queries(2):
            page = client.get(following).json()
        assert len(page["results"]) == 3
        seen += [item[key] for item in page["results"]]
        following = page["next"]
    assert len(set(seen)) == len(seen) == 9


def test_a_forwarded_address_counts_only_from_the_installed_proxy(monkeypatch):
    forwarded = {"REMOTE_ADDR": "127.0.0.1", "HTTP_X_FORWARDED_FOR": "192.0.2.9"}
    assert source(forwarded) == "127.0.0.1"
    monkeypatch.setenv("FUMEHOOD_HTTPS", "1")
    assert source(forwarded) == "192.0.2.9"
    assert source({**forwarded, "REMOTE_ADDR": "192.0.2.1"}) == "192.0.2.1"
    assert source({**forwarded, "HTTP_X_FORWARDED_FOR": "someone else"}) == "127.0.0.1"
