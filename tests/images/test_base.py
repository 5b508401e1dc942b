"""What a workload finds in `base`. Packages come from files here; the mirrors' own tests fetch them."""

import pytest

from tests.machines.fixtures import launcher, vm  # noqa: F401

# ruff: noqa: F811

pytestmark = [pytest.mark.vm, pytest.mark.slow]

INSTALL = r"""
id; pwd; . /etc/os-release; echo $VERSION_ID

mkdir -p wheel/hello-1.dist-info && cd wheel
echo 'print("from pip")' > hello.py
printf 'Metadata-Version: 2.1\nName: hello\nVersion: 1\n' > hello-1.dist-info/METADATA
printf 'Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n' > hello-1.dist-info/WHEEL
touch hello-1.dist-info/RECORD
python -m zipfile -c ../hello-1-py3-none-any.whl * && cd
pip install hello-1-py3-none-any.whl >&2
python -c 'import hello'

mkdir -p deb/DEBIAN deb/usr/share/hello
echo 'from apt' > deb/usr/share/hello/text
printf 'Package: hello\nVersion: 1\nArchitecture: all\nMaintainer: tests\nDescription: test\n' > deb/DEBIAN/control
dpkg-deb --root-owner-group --build deb /tmp/hello.deb >&2
sudo apt-get install --yes /tmp/hello.deb >&2
cat /usr/share/hello/text
"""


def test_the_user_installs_with_pip_and_apt_and_needs_no_flags(vm):
    output = vm.guest.run(["bash", "-ec", INSTALL], user="user", timeout=400)
    assert output.stdout.decode().splitlines() == [
        "uid=1000(user) gid=1000(user) groups=1000(user)",
        "/home/user",
        "13",
        "from pip",
        "from apt",
    ], output.stderr.decode()
