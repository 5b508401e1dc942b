import logging
import os
import subprocess
import sys
from pathlib import Path

import pytest

from appliance import environment, logs
from appliance.errors import Invalid


@pytest.mark.parametrize("value", ["ten", "-1", "nan", "inf", "1.5"])
def test_a_bad_host_setting_is_named(monkeypatch, value):
    monkeypatch.setenv("FUMEHOOD_POOL_SIZE", value)
    with pytest.raises(Invalid, match="FUMEHOOD_POOL_SIZE"):
        environment.host_settings.POOL_SIZE  # noqa: B018


def test_every_bad_setting_and_mistyped_name_is_reported_at_start(tmp_path):
    wrong = {"FUMEHOOD_MAX_IMAGE_MIB": "8G", "FUMEHOOD_RUNTIME": "kvm", "FUMEHOOD_POOLSIZE": "3"}
    for command in (["up"], ["init"], ["serve", "gateway"], ["doctor"]):
        env = os.environ | wrong | {"FUMEHOOD_DATA": str(tmp_path / "data")}
        done = subprocess.run(
            [sys.executable, "-m", "appliance.cli", *command], env=env, capture_output=True, text=True
        )
        assert done.returncode == 1
        assert 'FUMEHOOD_POOLSIZE is not a setting, and is ignored; did you mean "FUMEHOOD_POOL_SIZE"?' in done.stderr
        assert "FUMEHOOD_MAX_IMAGE_MIB must be a number, 0 or more, not '8G'" in done.stderr
        assert "FUMEHOOD_RUNTIME must be one of auto, firecracker, qemu, not 'kvm'" in done.stderr
        assert not (tmp_path / "data").exists()


def test_the_manual_has_the_table_of_settings():
    assert environment.table() in (Path(__file__).parents[2] / "docs" / "settings.md").read_text()


def test_nobodys_text_forges_a_line_in_a_log():
    try:
        raise ValueError("a\nERROR forged")
    except ValueError as error:
        record = logging.LogRecord("x", 30, "", 0, "saw %s", ("b\nERROR \x1b[2J\u202e",), (ValueError, error, None))
    first, *rest = logs.Formatter().format(record).split("\n")
    assert first == r"WARNING x: saw b\nERROR \x1b[2J\u202e"
    assert all(line.startswith("    ") for line in rest)
