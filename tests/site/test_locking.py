"""Configuration is worked out before the write lock is taken, and a change that slips in between is never lost."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
from django.contrib.auth.hashers import get_hasher
from django.db import connection

from appliance.access import accounts, plans, roles, tokens
from appliance.access.models import Account, Token
from appliance.audit.models import Event
from appliance.egress import grants, lockdown, profiles, secrets
from appliance.egress.models import Profile
from appliance.errors import Conflict, Invalid, Unauthenticated
from appliance.policy import profiles as compiler
from appliance.sandboxes.models import Upload
from appliance.site import sections
from appliance.site.apply import apply
from tests.egress.support import save_profiles
from tests.site.large import as_file, many_agents, shared_profile

pytestmark = pytest.mark.django_db(transaction=True)


def is_locked():
    return connection.in_atomic_block and connection.intent.writes


@pytest.fixture
def seen(monkeypatch):
    """Counts statements, parsed rules and hashed passwords, each with whether the write lock was held."""
    counts = Counter()

    def counting(what, function):
        def run(*arguments, **options):
            counts[what, is_locked()] += 1
            return function(*arguments, **options)

        return run

    hasher = type(get_hasher())
    monkeypatch.setattr(hasher, "encode", counting("hash", hasher.encode))
    monkeypatch.setattr(compiler, "parse_rule", counting("parse", compiler.parse_rule))
    with connection.execute_wrapper(counting("sql", lambda execute, *rest: execute(*rest))):
        yield counts


@pytest.fixture
def meanwhile(monkeypatch):
    """`meanwhile(action)` has it happen once, after the next plan is worked out and before it is written."""
    waiting, writer = [], plans.Plan._writer

    def interrupted(plan):
        if waiting:
            waiting.pop()()
        return writer(plan)

    monkeypatch.setattr(plans.Plan, "_writer", interrupted)
    return waiting.append


def test_a_dry_run_never_takes_the_lock(admin, seen):
    seen.clear()
    assert sum(map(bool, apply(admin, as_file(many_agents(50, 200)), check=True))) == 53
    assert seen["sql", False]
    assert not [what for what, locked in seen if locked]


def test_the_statements_under_the_lock_do_not_grow_with_the_file(admin, seen):
    apply(admin, as_file(many_agents(1, 100)))
    counts = []
    for agents in (3, 300):
        seen.clear()
        apply(admin, as_file(many_agents(agents, 200 + agents * 10)))
        counts.append(seen["sql", True])
        assert not seen["parse", True]
    assert counts[0] == counts[1] < 25
    assert Account.objects.filter(role__name="worker").count() == 300
    assert Event.objects.filter(kind="config.changed", subject__startswith="agent:bot").count() == 300


def test_a_shared_profile_is_compiled_once_and_held_once(admin, seen):
    apply(admin, as_file(shared_profile(20, 500)))
    catalog = grants.Catalog()
    teams = [catalog.profile(f"team{n}").compiled for n in range(20)]
    assert len({id(team.allow.at("https", "h7.example", 443)[0]) for team in teams}) == 1
    assert grants.profile("team3").compiled is teams[3]

    seen.clear()
    profiles.add_rule(admin, "shared", "deny", "h7.example")
    catalog = grants.Catalog()
    assert all(len(catalog.profile(f"team{n}").compiled.deny) == 1 for n in range(20))
    assert (seen["parse", False] <= 2, seen["parse", True]) == (True, 0)


def test_no_password_is_hashed_under_the_lock(system, seen):
    kept = []
    assert accounts.ensure_admin(lambda *both: kept.append((both, is_locked()))) == kept[0][0]
    assert kept[0][1]
    accounts.reset_password(system, "admin", "correct horse battery")
    accounts.change_password(
        type(system)(Account.objects.get(name="admin")), "correct horse battery", "another long phrase"
    )
    assert (seen["hash", False] >= 3, seen["hash", True]) == (True, 0)


def test_a_lockdown_goes_ahead_of_other_writers(operator):
    intents = []

    def note(execute, *rest):
        if is_locked():
            intents.append(connection.intent.urgent)
        return execute(*rest)

    with connection.execute_wrapper(note):
        lockdown.switch(operator, True)
    assert set(intents) == {True}


def test_rules_that_are_added_at_once_are_all_kept(admin):
    def add(n):
        try:
            profiles.add_rule(admin, "p", "allow", f"h{n}.example")
        finally:
            connection.close()

    profiles.save(admin, "p", {})
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(add, range(16)))
    assert len(Profile.objects.get().allow) == 16


def test_a_checked_change_is_held_to_its_token_up_to_the_write(admin, meanwhile):
    profiles.save(admin, "p", {})
    file = b"profiles: {p: {allow: a.example}}"
    token = apply(admin, file, check=True).token
    meanwhile(lambda: profiles.add_rule(admin, "p", "deny", "late.example"))
    with pytest.raises(Conflict, match="not the change that was checked"):
        apply(admin, file, token=token)
    assert Profile.objects.get().deny == ["late.example"]


def test_two_changes_cannot_make_a_cycle_or_open_a_tunnel_together(admin, meanwhile):
    save_profiles(admin, {"a": {}, "b": {}, "both": {"include": ["a", "b", "registries"]}})
    tunnel = {"allow": ["tcp://db.example:443"]}
    for other, mine, words in [
        (lambda: profiles.save(admin, "b", {"include": ["a"]}), {"include": ["b"]}, "cycle"),
        (lambda: profiles.save(admin, "b", {"allow": ["db.example"]}), tunnel, "would break"),
        (lambda: sections.save(admin, "mirrors", {"npm": {"url": "https://db.example/"}}), tunnel, "would break"),
    ]:
        meanwhile(other)
        with pytest.raises(Invalid, match=words):
            profiles.save(admin, "a", mine)
        profiles.save(admin, "b", {})


def test_nothing_comes_to_name_what_was_deleted_meanwhile(admin, meanwhile):
    profiles.save(admin, "p", {})
    meanwhile(lambda: profiles.delete(admin, "p"))
    with pytest.raises(Invalid, match='no profile "p"'):
        roles.save(admin, "r", {"profiles": ["p"]})
    roles.save(admin, "r", {})
    meanwhile(lambda: roles.delete(admin, "r"))
    with pytest.raises(Invalid, match='no role "r"'):
        accounts.save(admin, "agent", "bot", {"role": "r"})


def test_a_suspension_or_a_value_that_comes_meanwhile_stays(admin, agent, meanwhile):
    meanwhile(lambda: accounts.suspend(admin, "ci-bot"))
    accounts.save(admin, "agent", "ci-bot", {"role": "coder", "description": "edited"})
    assert Account.objects.filter(name="ci-bot", suspended=True, description="edited").exists()

    secrets.save(admin, "key", {"send_to": ["a.example"]})
    meanwhile(lambda: secrets.set_value(admin, "key", "sk-5f1c9a7e"))
    secrets.save(admin, "key", {"send_to": ["a.example"], "description": "edited"})
    assert secrets.get(admin, "key").has_value


def test_two_admins_cannot_both_step_down(admin, system, meanwhile):
    accounts.save(system, "user", "second", {"role": "admin"})
    meanwhile(lambda: accounts.save(system, "user", "second", {"role": "auditor"}))
    with pytest.raises(Conflict, match="last admin"):
        accounts.save(system, "user", "admin", {"role": "auditor"})


def test_a_file_is_not_applied_for_a_token_that_was_revoked_meanwhile(admin, system, meanwhile):
    meanwhile(lambda: tokens.revoke(system, admin.token_id))
    with pytest.raises(Unauthenticated):
        apply(admin, b"profiles: {p: }")
    assert not Profile.objects.exists()


def test_an_account_with_a_long_history_is_barred_and_then_deleted_in_batches(admin, agent):
    Upload.objects.bulk_create(Upload(id=f"u{n}", owner=agent.account, size=1) for n in range(35))
    for _ in range(12):
        tokens.create(admin, "ci-bot")
    batches = []

    def note(execute, sql, *rest):
        result = execute(sql, *rest)
        if sql.startswith('UPDATE "sandboxes_upload"'):
            batches.append((rest[-1]["cursor"].rowcount, Account.objects.get(name="ci-bot").suspended))
        return result

    with connection.execute_wrapper(note):
        accounts.delete(admin, "agent", "ci-bot")
    assert batches[:4] == [(10, True), (10, True), (10, True), (5, True)]
    assert Upload.objects.filter(owner=None).count() == 35
    assert list(Token.objects.values_list("account__name", flat=True)) == ["admin"]
