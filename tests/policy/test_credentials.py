"""Which credential a request gets, and what it may have the server do with that."""

import pytest

from appliance.policy import bind, compile_profile, decide, registries, request_from_url

DIGEST = "sha256:" + "a" * 64
REGISTRY = bind("registry", "registry:robot", ["r.example"])


def aws(*send_to):
    return bind("bucket", "aws:ID", send_to, {"region": "site-1", "service": "s3"})


def decision(url, method, allow, secrets, deny=(), **fields):
    return decide(compile_profile(allow, deny), request_from_url(url, method)._replace(**fields), secrets=secrets)


def test_a_certificate_stands_beside_a_header_and_each_keeps_to_its_send_to():
    secrets = [bind("key", "bearer", ["a.example"]), bind("cert", "mtls", ["a.example/ledger"])]
    inside, outside = (decision(f"a.example/{path}", "GET", ["a.example"], secrets) for path in ("ledger/1", "x"))
    assert (inside.secret, inside.certificate, outside.secret, outside.certificate) == ("key", "cert", "key", "")
    for path in ("ledger/../x", "ledger%2Fx"):
        assert decision(f"a.example/{path}", "GET", ["a.example"], secrets).reason == "unclear_path"


@pytest.mark.parametrize(
    ("method", "path", "scopes"),
    [
        ("GET", "/v2/", ()),
        ("GET", "/v2/_catalog", ("registry:catalog:*",)),
        ("HEAD", f"/v2/team/app/blobs/{DIGEST}", ("repository:team/app:pull",)),
        ("GET", "/v2/team/manifests/manifests/1.0", ("repository:team/manifests:pull",)),
        ("GET", "/v2/app/tags/list?n=5", ("repository:app:pull",)),
        ("PUT", "/v2/app/manifests/latest", ("repository:app:pull,push",)),
        ("PATCH", "/v2/app/blobs/uploads/3f9c?_state=x", ("repository:app:pull,push",)),
        ("DELETE", f"/v2/app/manifests/{DIGEST}", ("repository:app:delete",)),
        ("POST", f"/v2/a/blobs/uploads/?mount={DIGEST}&from=b%2Fc", ("repository:a:pull,push", "repository:b/c:pull")),
    ],
)
def test_a_registry_tokens_scope_follows_from_the_path_and_the_method(method, path, scopes):
    assert decision(f"r.example{path}", method, ["r.example"], [REGISTRY]).secret == "registry"
    assert registries.scopes(request_from_url(f"r.example{path}", method)) == scopes


@pytest.mark.parametrize("path", ["/", "/token", "/v2/token", "/v2/auth", "/v2/app:push/tags/list", "/v2/a/../token"])
def test_only_a_registrys_own_api_gets_its_credential(path):
    found = decision(f"r.example{path}", "GET", ["r.example"], [REGISTRY])
    assert (found.allowed, found.secret) == (True, "")


def test_a_rule_for_one_repository_lets_a_client_ask_for_the_version():
    allow, narrow = ["GET,HEAD r.example/v2/team/"], bind("registry", "registry:robot", ["r.example/v2/team/"])
    for secret in (REGISTRY, narrow):
        assert decision("r.example/v2/", "GET", allow, [secret])[:5:4] == (True, "registry")
        assert not decision("r.example/v2/_catalog", "GET", allow, [secret]).allowed
    assert not decision("r.example/v2/", "GET", allow, []).allowed
    assert not decision("r.example/v2/", "GET", ["PUT r.example/v2/team/", "r.example/ui"], [REGISTRY]).allowed


@pytest.mark.parametrize(
    ("query", "reason"),
    [
        (f"mount={DIGEST}&from=team/base", ""),
        (f"mount={DIGEST}&from=finance/app", "not_allowed"),
        (f"mount={DIGEST}&%66rom=finance/app", "not_allowed"),
        (f"mount={DIGEST}&from=team/private", "denied_by_rule"),
        (f"mount={DIGEST}&from=team/base&from=finance/app", "malformed"),
        (f"mount={DIGEST}&from=team/../finance", "malformed"),
        (f"mount={DIGEST}&from=team/a:push", "malformed"),
    ],
)
def test_a_mounts_source_must_be_allowed_as_a_read(query, reason):
    url, rules = f"r.example/v2/team/app/blobs/uploads/?{query}", ["r.example/v2/team/"]
    assert decision(url, "POST", rules, [REGISTRY], ["r.example/v2/team/private"]).reason == reason


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("/mine/a%20b?versionId=3", ""),
        ("mine%2Fdeep/key", ""),
        ("theirs/key", "not_allowed"),
        ("mine/../theirs/key", "unclear_path"),
        ("mine/%2e%2e/theirs/key", "unclear_path"),
        ("mine/pay+roll", "denied_by_rule"),
        ("mine/pay%20roll%3FversionId=null", "denied_by_rule"),
        ("mine/pay%20roll#x", "malformed"),
        ("//mine/theirs/key", "malformed"),
        ("arn:aws:s3:site-1:1:accesspoint/x/object/key", "malformed"),
    ],
)
def test_a_copys_source_must_be_allowed_as_a_read(source, reason):
    rules = ["s3.example/mine/"], [aws("s3.example")], ["s3.example/mine/pay%20roll"]
    assert decision("s3.example/mine/copy", "PUT", *rules, copy_sources=(source,)).reason == reason


def test_a_copy_cannot_hide_in_the_query_or_leave_send_to():
    secrets = [aws("s3.example/mine/")]
    assert "send_to" in decision("s3.example/mine/x?X-Amz-Copy-Source=theirs/y", "PUT", ["s3.example"], secrets).why


@pytest.mark.parametrize(
    ("host", "send_to"),
    [
        ("mine.s3.eu-west-1.amazonaws.com", ["mine.s3.eu-west-1.amazonaws.com"]),
        ("mine.store.corp.example", ["*.store.corp.example"]),
        ("mine.store.corp.example", ["mine.store.corp.example", "store.corp.example"]),
    ],
)
def test_where_the_bucket_is_in_the_host_a_copys_source_is_looked_for_there(host, send_to):
    found = [decision(f"{host}/x", "PUT", [host], [aws(*send_to)], copy_sources=(one,)) for one in ("mine/y", "our/y")]
    assert [one.reason for one in found] == ["", "not_allowed"]


@pytest.mark.parametrize(
    ("send_to", "reason"),
    [
        (["mine.store.example"], "not_allowed"),  # It may be a bucket's own name, and then "our" is another bucket.
        (["mine.store.example", "*.mine.store.example"], ""),
        (["mine.store.example/our/", "mine.store.example/x"], ""),
    ],
)
def test_a_host_is_taken_to_have_buckets_in_its_paths_only_if_send_to_says_so(send_to, reason):
    host = "mine.store.example"
    assert decision(f"{host}/x", "PUT", [host], [aws(*send_to)], copy_sources=("our/y",)).reason == reason
