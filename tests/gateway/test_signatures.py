"""`auth: aws:`, with botocore's signer as the oracle."""

import hashlib
from urllib.parse import quote

import pytest
from botocore.auth import S3SigV4Auth, SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials
from hypothesis import given, settings
from hypothesis import strategies as st

from appliance.gateway.auth.aws import authorization
from appliance.policy import Auth, Request
from tests.gateway.rig import KEY

STAMP, HASH = "20260102T030405Z", hashlib.sha256(b"").hexdigest()
odd = st.text("aB1 +%/.~é☃&=?*'", max_size=8)


def oracle(service, method, url, headers, body=b""):
    signer = (S3SigV4Auth if service == "s3" else SigV4Auth)(Credentials("ID", KEY), service, "site-1")
    request = AWSRequest(method, url, headers, body)
    request.context["timestamp"] = headers["x-amz-date"]
    return signer.signature(signer.string_to_sign(request, signer.canonical_request(request)), request)


@settings(max_examples=200, derandomize=True, deadline=None)
@given(
    st.sampled_from(["s3", "sqs"]),
    odd,
    st.lists(st.tuples(odd.filter(bool), odd), max_size=3),
    st.text("a ,", max_size=6),
)
def test_the_signature_is_botocores(service, key, pairs, meta):
    path, query = f"/b/{quote(key)}", "&".join(f"{quote(name, '')}={quote(value, '')}" for name, value in pairs)
    headers = {"host": "h.example", "x-amz-date": STAMP, "x-amz-meta-a": meta, "x-amz-content-sha256": HASH}
    request, lines = (
        Request("https", "h.example", 443, "PUT", path, query),
        [f"{n}: {v}".encode() for n, v in headers.items()],
    )

    ours = authorization(
        Auth("aws", "ID", region="site-1", service=service), KEY.encode(), request, lines, HASH.encode(), STAMP.encode()
    )

    assert ours.decode().endswith("Signature=" + oracle(service, "PUT", f"https://h.example{path}?{query}", headers))


def checks_signature(service):
    def handler(call):
        given = call.headers["Authorization"]
        names = given.partition("SignedHeaders=")[2].partition(",")[0].split(";")
        headers = {name: ",".join(call.headers.get_all(name)) for name in names}
        expected = oracle(service, call.method, f"https://{call.headers['Host']}{call.target}", headers, call.body)
        call.reply(given, 200 if given.endswith(expected) else 403)

    return handler


def signing(rig, service):
    api = rig.upstream(checks_signature(service))
    secret = rig.secret(api.url, auth="aws:ID", region="site-1", service=service)
    return api, rig.sandbox(f"{api.url}/mine/", secrets=[secret])


def test_what_the_guest_signed_is_replaced_and_an_echoed_signature_is_masked(rig):
    api, guest = signing(rig, "s3")
    theirs = {
        "Authorization": "AWS4-HMAC-SHA256 Credential=FUMEHOODSTANDINKEY00/x, SignedHeaders=host, Signature=0",
        "X-Amz-Date": STAMP,
        "X-Amz-Security-Token": "theirs",
        "X-Amz-Meta-A": "b",
        "Range": "bytes=0-",
    }

    reply = guest.get(api, "/mine/a%20b?x=1", headers=theirs)

    assert reply.status == 200 and reply.text.endswith("Signature=" + "*" * 64)
    [call] = api.requests
    assert "x-amz-meta-a" in call.headers["Authorization"] and not call.headers["X-Amz-Security-Token"]
    assert len(call.headers.get_all("X-Amz-Date")) == 1
    assert "severity" not in rig.requests()[0]


def test_another_services_body_is_read_whole_and_hashed(rig):
    api, guest = signing(rig, "sqs")
    line, body = guest.to(api), b"{" * 600_000

    line.start("/mine/", "POST", {"Content-Length": len(body), "Expect": "100-continue"})
    assert line.file.readline().startswith(b"HTTP/1.1 100") and line.file.readline() == b"\r\n"

    assert (line.send(body).reply().status, api.requests[0].body) == (200, body)


@pytest.mark.parametrize("framing", ["Content-Length: 2000000\r\n\r\n", "Transfer-Encoding: chunked\r\n\r\n200000\r\n"])
def test_a_body_too_large_to_hash_is_refused_before_any_of_it_leaves(make_rig, framing):
    api, guest = signing(make_rig(body_mib=1), "sqs")

    reply = guest.to(api).send(f"POST /mine/ HTTP/1.1\r\nHost: HOST\r\n{framing}").send(b"{" * 1_100_000).reply()

    assert (reply.error, api.connections) == ("body_too_large", 0) and "1 MiB" in reply.text


@pytest.mark.parametrize(
    ("header", "said"),
    [
        ({"X-Amz-Content-SHA256": "STREAMING-AWS4-HMAC-SHA256-PAYLOAD"}, "signed each chunk"),
        ({"x-amz-copy-source": "/theirs/key"}, "copies from a place that it may not read"),
        ({"X_Amz_Copy_Source": "/theirs/key"}, "copies from a place that it may not read"),
    ],
)
def test_what_cannot_be_signed_is_refused_by_name(rig, header, said):
    api, guest = signing(rig, "s3")

    assert said in guest.get(api, "/mine/key", method="PUT", headers=header).text
    assert api.connections == 0
