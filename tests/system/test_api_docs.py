"""The program with which docs/api.md starts works as printed."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow


def test_the_first_example_submits_a_task_and_reads_its_result(appliance):
    page = (Path(__file__).parents[2] / "docs" / "api.md").read_text()
    program = re.search(r"```python\n(.*?)```", page, re.DOTALL)[1]
    env = {"FUMEHOOD_URL": appliance.url, "FUMEHOOD_TOKEN": appliance.agent("api-docs").token}
    printed = subprocess.run([sys.executable, "-c", program], env=env, stdout=subprocess.PIPE, text=True, check=True)
    assert printed.stdout.strip() == "succeeded 0 42"
    assert len(program.splitlines()) <= 10
