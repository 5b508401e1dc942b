"""The example, from outside the checkout: with a wheel built here, and with an install from a git URL."""

import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from tests.system.appliance import WITHOUT_VMS, Appliance
from tests.system.example import run_example

pytestmark = [pytest.mark.slow, pytest.mark.packaging]

CHECKOUT = Path(__file__).parents[2]


def install(source, folder):
    """A new environment with Fumehood itself, which borrows only its dependencies from this one."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
    [packages] = folder.glob("lib/*/site-packages")
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    python = folder / "bin" / "python"
    subprocess.run([python, "-m", "pip", "install", "-qI", "--no-deps", "--no-build-isolation", source], check=True)
    where = subprocess.check_output([python, "-P", "-c", "import appliance; print(appliance.__file__)"], text=True)
    assert Path(where.strip()).is_relative_to(packages)
    return [folder / "bin" / "fumehood"]


@pytest.mark.vm
def test_a_wheel_runs_the_example_and_serves_the_console(tmp_path):
    build = [sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, CHECKOUT]
    subprocess.run(build, check=True, capture_output=True)
    with Appliance(command=install(next(tmp_path.glob("*.whl")), tmp_path / "env")) as appliance:
        run_example(appliance)
        assert "password" in appliance.admin.http.get(appliance.url, follow_redirects=True).text


def test_an_install_from_git_runs_the_example(tmp_path):
    [fumehood] = install(f"git+{CHECKOUT.as_uri()}", tmp_path / "env")
    assert subprocess.check_output([fumehood, "--version"]).startswith(b"fumehood ")
    with Appliance(command=[fumehood.with_name("python"), *WITHOUT_VMS[1:]], real_vms=False) as appliance:
        run_example(appliance)
