"""A real Chromium in a guest of the default size. It takes minutes under emulation, so it runs only when named:

pytest tests/system/with_chromium.py
"""

import re
import subprocess
import tarfile
from pathlib import Path

import pytest

pytestmark = [pytest.mark.vm, pytest.mark.slow]

CHROMIUM = Path("/usr/lib/chromium")
OF_THE_IMAGE = re.compile(r"(ld-linux|lib(c|m|dl|rt|pthread|resolv|gcc_s|stdc\+\+)\.so)")


def pack(target):
    """This host's Chromium, with NSS's modules and the libraries that both need."""
    modules = [path for name in ("softokn3", "freebl*3") for path in Path("/usr/lib").glob(f"*-gnu/lib{name}.so")]
    linked = subprocess.check_output(["ldd", CHROMIUM / "chromium", CHROMIUM / "chrome_crashpad_handler", *modules])
    libraries = {*modules, *(Path(found) for found in re.findall(r"=> (/\S+)", linked.decode()))}
    with tarfile.open(target, "w", dereference=True) as archive:
        archive.add(CHROMIUM, ".")
        archive.add("/usr/share/fonts/truetype/dejavu", "fonts")
        for library in libraries:
            if not OF_THE_IMAGE.match(library.name):
                archive.add(library, f"lib/{library.name}")


def test_chromium_renders_an_allowed_https_page_with_no_flags_about_trust(service, tmp_path):
    pack(tmp_path / "chromium.tar")
    with open(tmp_path / "chromium.tar", "rb") as archive:
        upload = service.agent.call("POST", "uploads/", content=archive, params={"tar": "true"})["id"]
    script = f"""
        sudo mkdir -p /etc/fonts
        echo '<fontconfig><dir>/opt/chromium/fonts</dir></fontconfig>' | sudo tee /etc/fonts/fonts.conf > /dev/null
        export LD_LIBRARY_PATH=/opt/chromium/lib
        /opt/chromium/chromium --headless --no-sandbox --disable-gpu --dump-dom {service.url}/from-chromium"""

    result = service.agent.run(script, files=[{"path": "/opt/chromium", "upload": upload}])

    assert result.task["memory_mib"] == 512
    assert result.state == "succeeded" and ">welcome\n</pre>" in result.stdout, (result.stdout[:500], result.stderr)
