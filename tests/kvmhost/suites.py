"""Runs a file of tests once on the KVM host, so that the outer run can report each of them as a test of its own."""

import ast
import shlex
from xml.etree import ElementTree

import pytest

from tests.kvmhost import hosts

# Under emulation each plugin and conftest.py costs seconds, so a file that runs there imports its fixtures itself.
PYTEST = ["env", "PYTEST_DISABLE_PLUGIN_AUTOLOAD=1", "python", "-m", "pytest", "-p", "pytest_timeout"]
PYTEST += ["-p", "no:cacheprovider", "--noconftest", "-W", "ignore::pytest.PytestConfigWarning"]


class Suite:
    def __init__(self, path):
        self.path = path
        tree = ast.parse((hosts.CHECKOUT / path).read_text())
        self.names = [node.name for node in tree.body if isinstance(node, ast.FunctionDef) and node.name[:5] == "test_"]

    def run(self, folder):
        if why := hosts.obstacle():
            pytest.skip(why)
        script = f'exec {shlex.join([*PYTEST, self.path])} -v --junitxml "$RESULTS/report.xml"'
        with open(folder / "output", "wb") as output:
            try:
                hosts.run(["sh", "-c", script], folder, output, timeout=1400, slow_clock=4)
            finally:
                print((folder / "output").read_text(errors="replace"))
        return Report(ElementTree.parse(folder / "report.xml"))


class Report:
    def __init__(self, tree):
        self.cases = list(tree.iter("testcase"))

    def check(self, name):
        """Passes only if the test ran there and passed. One that was skipped, or never reached, fails."""
        cases = [case for case in self.cases if case.get("name").partition("[")[0] == name]
        faults = [
            fault for case in cases or self.cases for fault in case if fault.tag in ("failure", "error", "skipped")
        ]
        if faults or not cases:
            told = "\n".join(fault.text or fault.get("message") for fault in faults)
            pytest.fail(f"{name} {'failed' if cases else 'did not run'} under Firecracker\n{told}", pytrace=False)
