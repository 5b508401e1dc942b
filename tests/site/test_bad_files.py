"""A site file gives the same result however it was saved, or a message with the line and the cause."""

import codecs

import pytest

from appliance.errors import Invalid, TooLarge
from appliance.site import reader
from appliance.site.apply import apply
from appliance.site.export import export

CLEAN = """\
version: 1
hosts:
  llm.corp.example: 10.20.0.5
mirrors:
  pip:
    url: https://mirror.corp.example/simple/
profiles:
  coding:
    description: Zürich
    allow:
      - GET,POST https://llm.corp.example/v1/
    deny: [hr.corp.example]
    stop_after_denials: 20
secrets:
  llm-key:
    send_to: [https://llm.corp.example/v1/]
roles:
  coder:
    permissions: [tasks.submit]
    profiles: [coding]
    limits: {vcpus: 2}
agents:
  ci-bot: {role: coder}
"""

SAME = {
    "byte-order mark": codecs.BOM_UTF8 + CLEAN.encode(),
    "CRLF": CLEAN.replace("\n", "\r\n").encode(),
    "CR": CLEAN.replace("\n", "\r").encode(),
    "UTF-16": CLEAN.replace("\n", "\r\n").encode("utf-16"),
    "UTF-16 big-endian": codecs.BOM_UTF16_BE + CLEAN.encode("utf-16-be"),
    "UTF-16 unmarked": CLEAN.encode("utf-16-le"),
    "lower-case methods": CLEAN.replace("GET,POST", "post, get").encode(),
    "upper-case hosts": CLEAN.replace("corp.example", "Corp.EXAMPLE").encode(),
    "quoted numbers": CLEAN.replace(": 20", ': "20"').replace(": 2}", ": '2'}").replace("n: 1", 'n: "1"').encode(),
    "one string for a list": CLEAN.replace("[", "").replace("]", "").replace("\n      - GET", " GET").encode(),
    "document markers": f"---\n{CLEAN}...\n".encode(),
    "blank lines with tabs": CLEAN.replace("\nroles", "\n\t\nroles").encode(),
    "empty fields": (CLEAN.replace("    deny", "    mute:\n    deny") + "users:\nretention:\n").encode(),
    "merge keys": CLEAN.replace("{role: coder}", "{<<: {role: coder}}").encode(),
    "no last line break": CLEAN.rstrip().encode(),
}


@pytest.mark.parametrize("data", SAME.values(), ids=SAME)
def test_another_spelling_gives_the_same_result(admin, data):
    assert data != CLEAN.encode()
    assert apply(admin, data, check=True) == apply(admin, CLEAN.encode(), check=True)


@pytest.mark.parametrize(
    ("old", "new", "line", "words"),
    [
        ("    deny:", "    allow:", 12, "profiles.coding.allow: duplicate key; it is also on line 10"),
        ("10.20.0.5", "10.20.0.5\n  LLM.corp.example.: 10.20.0.6", 4, "duplicate key"),
        ("    deny:", "\tdeny:", 12, "there is a tab"),
        ("  llm-key:", "\tllm-key:", 15, "there is a tab"),
        ("    deny:", "\xa0\xa0\xa0\xa0deny:", 12, "no-break space"),
        ("deny: [", "deny:\xa0[", 12, "no-break space"),
        ("version: 1", "version:\xa01\n\n", 1, "no-break space"),
        ("version: 1", "```yaml\nversion: 1", 1, "Markdown code fence"),
        ("- GET", "-\xa0GET", 11, "no-break space"),
        ("role: coder", "role: coder\xa0", 23, "no-break space"),
        ("GET,POST https://llm.corp.example/v1/", '"GET\xa0llm.corp.example"', 11, "no-break space"),
        ("[coding]", "[cod\u200bing]", 20, "zero width space"),
        ("[coding]", "[\u201ccoding\u201d]", 20, "curly quote"),
        ("Zürich", "a\0b", 9, "control character (U+0000)"),
        ("Zürich", '"a\\0b"', 9, "NUL"),
        ("Zürich", '"\\ud800"', 9, "escape"),
        ("Zürich", "!!python/object:os.system x", 9, "tags are not supported"),
        ("[hr.corp.example]", "[*.corp.example]", 12, "needs quotes"),
        ("[hr.corp.example]", "[get,post hr.corp.example]", 12, "a method without a host"),
        ("[hr.corp.example]", "[hr.corp.example", 13, "from line 12"),
        ("GET,POST", "GET,PSOT", 11, 'did you mean "POST"'),
        ("GET,POST https://llm.corp.example/v1/", '"*.com"', 11, "anyone can register"),
        ("profiles:\n", "profils:\n", 7, 'did you mean "profiles"'),
        ("    allow:", "    alow:", 10, 'did you mean "allow"'),
        ("    allow:", "    include: [registry]\n    allow:", 10, 'did you mean "registries"'),
        ("    allow:", "    include: [coding]\n    allow:", 10, "cycle: coding -> coding"),
        ("[tasks.submit]", "[task.submit]", 19, 'did you mean "tasks.submit"'),
        ("[coding]", "[codign]", 20, 'did you mean "coding"'),
        ("[coding]", "[coding]\n    defaults: {profile: public}", 21, "not among the role's profiles"),
        ("simple/", "simple/\n    secret: llm-kye", 7, 'did you mean "llm-key"'),
        ("vcpus: 2", "vcpus: two", 21, 'must be a whole number, not "two"'),
        ("vcpus: 2", "vcpus: 0", 21, "must be at least 1"),
        ("vcpus: 2", "vcpus: 1.5", 21, "must be a whole number"),
        ("vcpus: 2", "vcpus: 99999999999999999999", 21, "too large"),
        ("10.20.0.5", "10.20.0.256", 3, "is not an address"),
        ("version: 1", "version: 2", 1, "must be 1"),
        ("{role: coder}", "{}", 23, "agents.ci-bot.role: is required"),
        ("ci-bot", "ci bot", 23, "is not a name"),
        ("agents:", "---\nagents:", 22, "a second document"),
        ("agents:", "trusted_cas: {corp: ca.pem}\nagents:", 22, "PEM text"),
    ],
)
def test_a_fault_is_named_with_its_line_and_changes_nothing(admin, old, new, line, words):
    before = export(admin)
    with pytest.raises(Invalid) as caught:
        apply(admin, CLEAN.replace(old, new, 1).encode())
    assert words in str(caught.value)
    assert caught.value.faults[0].line == line
    assert export(admin) == before


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (b"", "the file is empty"),
        (codecs.BOM_UTF8 + b"\r\n", "the file is empty"),
        (b"# nothing\n---\n", "the file is empty"),
        (b"- a\n- b", "must be a mapping"),
        (CLEAN.encode("latin-1"), "line 9: the file is not UTF-8"),
        (b"a: " + b"[" * 100_000, "line 1: .*nest"),
        (b"a: &a [*a]", "with its aliases"),
        (b"a: &a {<<: *a}", "with its aliases"),
        (b"a0: &a0 x\n" + b"".join(b"a%d: &a%d [*a%d, *a%d]\n" % (n + 1, n + 1, n, n) for n in range(30)), "aliases"),
    ],
    ids=range(9),
)
def test_a_file_that_is_no_site_file_is_named_as_such(admin, data, words):
    with pytest.raises(Invalid, match=words):
        apply(admin, data)


def test_a_file_over_the_limit_is_refused(admin):
    with pytest.raises(TooLarge, match="4 MiB"):
        apply(admin, b"#" * (reader.LARGEST + 1))


def test_all_faults_of_a_kind_are_listed_in_the_files_order(admin):
    with pytest.raises(Invalid) as caught:
        apply(admin, b"profiles:\n  a:\n    deny: [ftp://x]\n    allow: [a..b]\n  b:\n    networks: [x]")
    assert [fault.line for fault in caught.value.faults] == [3, 4, 6]


@pytest.mark.parametrize(
    "text",
    [
        "secrets: {key: hunter2}",
        "secrets: {key: {value: hunter2, send_to: a.example}}",
        "secrets: {key: {auth: Bearer hunter2, send_to: a.example}}",
        "secrets: {key: {value: 'hunter2}}",
        "mirrors: {pip: {url: 'https://me:hunter2@mirror.example/'}}",
        "trusted_cas: {a: '-----BEGIN PRIVATE KEY----- hunter2'}",
    ],
)
def test_a_credential_that_was_put_in_the_file_is_not_repeated(admin, text):
    with pytest.raises(Invalid) as caught:
        apply(admin, text.encode())
    assert "hunter2" not in str(caught.value)


def test_text_that_looks_like_another_type_stays_as_typed(admin):
    [change] = apply(admin, b"profiles: {007: {env: {A: no, B: 1.10, C: 22:22, D: 010, E: 2026-01-02}}}")
    assert change.subject == "profile:007"
    assert change.after["env"] == {"A": "no", "B": "1.10", "C": "22:22", "D": "010", "E": "2026-01-02"}
