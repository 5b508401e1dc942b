"""Reads the settings of this host, which are environment variables named FUMEHOOD_*."""

import math
import os

from appliance.errors import Invalid


def text(name: str, default: str = "") -> str:
    return os.environ.get(f"FUMEHOOD_{name}", "").strip() or default


def number(name: str, default: float) -> float:
    raw = text(name)
    try:
        value = float(raw) if raw else default
    except ValueError:
        value = math.nan
    if not 0 <= value < math.inf:
        raise Invalid(f"FUMEHOOD_{name} must be a number, 0 or more, not {raw!r}")
    return value


def integer(name: str, default: int) -> int:
    value = number(name, default)
    if value != int(value):
        raise Invalid(f"FUMEHOOD_{name} must be a whole number, not {text(name)!r}")
    return int(value)


def port() -> int:
    """Where the web process listens, on 127.0.0.1."""
    return integer("PORT", 8700)
