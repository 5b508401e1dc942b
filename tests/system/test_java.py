"""Java reads no variable and no system bundle for its trust, so the CA has to be in the image's own `cacerts`."""

import io
import re
import subprocess
import tarfile
from pathlib import Path

import pytest

from tests.images.archives import saved

pytestmark = pytest.mark.slow

FETCH = """
class Fetch {
    public static void main(String[] arguments) throws Exception {
        java.net.URI.create(arguments[0]).toURL().openStream().transferTo(System.out);
    }
}
"""


def java_layer(scratch):
    """This host's Java, cut down, where the usual images have theirs, with the libraries that it needs."""
    runtime = scratch / "openjdk"
    subprocess.run(["jlink", "--add-modules", "java.base,jdk.crypto.ec", "--output", runtime], check=True)
    (scratch / "Fetch.java").write_text(FETCH)
    subprocess.run(["javac", "-d", runtime / "app", scratch / "Fetch.java"], check=True)
    linked = subprocess.check_output(["ldd", runtime / "bin/java", *runtime.rglob("*.so")], text=True)
    layer = io.BytesIO()
    with tarfile.open(fileobj=layer, mode="w", dereference=True) as archive:
        archive.add(runtime, "opt/java/openjdk")
        for library in set(re.findall(r"(/\S+) \(0x", linked)):
            if not Path(library).is_relative_to(runtime):
                archive.add(library)
    return layer.getvalue()


def test_java_trusts_the_gateway_with_no_flags(appliance, service, tmp_path):
    image = saved(java_layer(tmp_path), Env=["PATH=/opt/java/openjdk/bin", "CLASSPATH=/opt/java/openjdk/app"])
    imported = appliance.cli("image", "import", "java", "-", input=image)
    assert imported.returncode == 0, imported

    result = service.agent.run(["java", "Fetch", f"{service.url}/from-java"], image="java")

    assert (result.state, result.stdout) == ("succeeded", "welcome\n"), result
