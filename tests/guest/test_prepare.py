import base64
import datetime
import hashlib
import io
import struct
import tarfile

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import pkcs12

from tests.guest.hosted import hosted_agent
from tests.guest.shell import sh

BUNDLE = "/etc/ssl/certs/ca-certificates.crt"
CERTIFI = "/usr/local/lib/python3.12/site-packages/certifi/cacert.pem"
JAVA = "/opt/java/openjdk/lib/security/cacerts"


def certificate(name):
    key = ec.generate_private_key(ec.SECP256R1())
    subject, now = x509.Name.from_rfc4514_string(f"CN={name}"), datetime.datetime.now(datetime.UTC)
    return x509.CertificateBuilder(subject, subject, key.public_key(), 1, now, now).sign(key, hashes.SHA256())


ROOT, OURS = certificate("A public root"), certificate("The appliance")
ROOT_PEM, OUR_PEM = (each.public_bytes(serialization.Encoding.PEM) for each in (ROOT, OURS))
IMAGE = {
    "/etc/passwd": b"root:x:0:0::/root:/bin/sh\nnode:x:1000:1000::/srv:/bin/sh",
    "/etc/group": b"root:x:0:\nnode:x:1000:\nstaff:x:50:node\n",
    "/etc/hosts": b"10.9.8.7 from-the-image\n",
    "/etc/pip.conf": b"the image's",
    BUNDLE: ROOT_PEM,
    CERTIFI: ROOT_PEM.strip(),
    JAVA: pkcs12.serialize_key_and_certificates(None, None, None, [ROOT], serialization.NoEncryption()),
}
FILES = {"/etc/pip.conf": "ours", "/etc/npm/new/npmrc": "ours"}


@pytest.fixture
def guest(tmp_path):
    with hosted_agent(tmp_path, IMAGE) as hosted:
        for _ in ("the template", "a pooled clone"):
            hosted.guest.warm_up()
        hosted.guest.prepare("first", ca_pem=OUR_PEM.decode(), env={"A": "1"}, files=FILES)
        yield hosted.guest


def read(guest, path):
    return b"".join(guest.get(path, 1 << 20))


def test_a_clone_gets_new_names_and_keeps_the_rest(guest):
    script = "echo $(hostname) $(cat /etc/hostname /etc/machine-id) $A $SSL_CERT_FILE"
    first = sh(guest, script).split()
    sh(guest, "echo 10.1.1.1 mine >> /etc/hosts; echo edited > /etc/pip.conf", user="root")
    guest.prepare("second", ca_pem=OUR_PEM.decode(), files=FILES)
    second = sh(guest, script).split()
    assert first[:2] == ["first"] * 2 and second[:2] == ["second"] * 2
    assert first[2] != second[2] and len(second[2]) == 32
    assert second[3:] == ["1", BUNDLE]
    hosts = read(guest, "/etc/hosts")
    assert hosts.count(b"127.0.1.1") == 1 and all(name in hosts for name in (b"second", b"mine", b"from-the-image"))
    assert read(guest, BUNDLE).count(OUR_PEM) == 1
    assert read(guest, "/etc/pip.conf") == b"edited\n"


def test_files_of_a_former_profile_are_withdrawn(guest):
    guest.prepare("first", files={})
    assert sh(guest, "cat /etc/pip.conf; ls /etc/npm/new") == "the image's"


def test_a_file_for_the_homes_belongs_to_each_account_and_is_withdrawn_too(guest):
    guest.prepare("first", files={"~/.tool/init.d/ours": "text"}, user="node")
    script = "cd ~/.tool; echo $(cat init.d/ours) $(stat -c %u . init.d init.d/ours | uniq)"
    assert (sh(guest, script), sh(guest, script, user="user")) == ("text 1000", "text 1001")
    assert b".tool" not in b"".join(guest.export_root(64 << 20))
    guest.prepare("first", files={})
    assert sh(guest, "ls ~/.tool/init.d") == ""


def test_the_images_user_and_folder_become_the_defaults(guest):
    assert sh(guest, "id -u") == "1001"
    guest.prepare("first", user="node", cwd="/app")
    assert sh(guest, "echo $(id -un) $(id -G) $HOME $PWD") == "node 1000 50 /srv /app"
    assert guest.put("file", b"").path == "/app/file"


def test_the_ca_joins_the_roots_in_every_store(guest):
    for path in (BUNDLE, CERTIFI):
        assert x509.load_pem_x509_certificates(read(guest, path)) == [ROOT, OURS]
    assert sh(guest, "cat $NODE_EXTRA_CA_CERTS") == OUR_PEM.decode().strip()
    store = read(guest, JAVA)
    assert struct.unpack_from("!III", store) == (0xFEEDFEED, 2, 2)
    assert all(each.public_bytes(serialization.Encoding.DER) in store for each in (ROOT, OURS))
    assert hashlib.sha1("changeit".encode("utf-16-be") + b"Mighty Aphrodite" + store[:-20]).digest() == store[-20:]


def test_an_export_has_the_workloads_changes_and_none_of_ours(guest):
    script = "echo new > /new; ln /new /same; chown 7:8 /new; chmod 4750 /new; rm /bin/yes; echo more >> /etc/hosts"
    sh(guest, script, user="root")
    exported = b"".join(guest.export_root(64 << 20))
    with tarfile.open(fileobj=io.BytesIO(exported)) as archive:
        names = set(archive.getnames())
        for path in ("/etc/pip.conf", BUNDLE, CERTIFI, JAVA):
            assert archive.extractfile(path[1:]).read() == IMAGE[path]
        assert archive.extractfile("etc/hosts").read() == IMAGE["/etc/hosts"] + b"more\n"
        new, same = archive.getmember("new"), archive.getmember("same")
        assert (new.uid, new.gid, new.mode, same.islnk(), same.linkname) == (7, 8, 0o4750, True, "new")
        assert archive.getmember("bin/sh").linkname == "busybox"
    assert {"proc", "dev", "home/user"} <= names
    assert not names & {"bin/yes", "etc/hostname", "etc/machine-id", "etc/npm", "dev/null", "proc/1", "usr/local/share"}
    assert base64.b64encode(OURS.public_bytes(serialization.Encoding.DER))[128:192] not in exported
