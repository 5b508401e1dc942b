import logging

import pytest

from appliance import environment, logs
from appliance.errors import Invalid


@pytest.mark.parametrize("value", ["ten", "-1", "nan", "inf", "1.5"])
def test_a_bad_host_setting_is_named(monkeypatch, value):
    monkeypatch.setenv("FUMEHOOD_POOL_SIZE", value)
    with pytest.raises(Invalid, match="FUMEHOOD_POOL_SIZE"):
        environment.integer("POOL_SIZE", 2)


def test_nobodys_text_forges_a_line_in_a_log():
    try:
        raise ValueError("a\nERROR forged")
    except ValueError as error:
        record = logging.LogRecord("x", 30, "", 0, "saw %s", ("b\nERROR \x1b[2J\u202e",), (ValueError, error, None))
    first, *rest = logs.Formatter().format(record).split("\n")
    assert first == r"WARNING x: saw b\nERROR \x1b[2J\u202e"
    assert all(line.startswith("    ") for line in rest)
