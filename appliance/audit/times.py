"""Reads the times that people type."""

import re
from datetime import UTC, datetime, timedelta

from appliance.errors import Invalid

_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}
_DAYS_AGO = {"today": 0, "yesterday": 1}
_AGE = re.compile(r"(?:[0-9]{1,9} ?[smhdw] ?)+")
_DATE = re.compile(r"[0-9]{4}-?[0-9]{2}-?[0-9]{2}")
# An unescaped + in an address arrives as a space.
_LOST_PLUS = re.compile(r"(:[0-9]{2}(?:\.[0-9]+)?) ([0-9]{2}:?[0-9]{2})$")


def parse(text: str, field: str, *, end_of_day: bool = False, now: datetime | None = None) -> datetime:
    """Parse an age (`2h`, `1d12h`), `now`, `today`, `yesterday`, a date, or an ISO 8601 time (UTC by default)."""
    text, now = text.strip(), now or datetime.now(UTC)
    if text.lower() == "now":
        return now
    if text.lower() in _DAYS_AGO:
        text = (now.date() - timedelta(days=_DAYS_AGO[text.lower()])).isoformat()
    try:
        if _AGE.fullmatch(age := text.lower().removesuffix(" ago")):
            seconds = sum(int(number) * _SECONDS[unit] for number, unit in re.findall(r"([0-9]+) ?(\w)", age))
            return now - timedelta(seconds=seconds)
        moment = datetime.fromisoformat(_LOST_PLUS.sub(r"\1+\2", text.upper()))
        if end_of_day and _DATE.fullmatch(text):
            moment += timedelta(days=1)
        return moment.astimezone(UTC) if moment.tzinfo else moment.replace(tzinfo=UTC)
    except (ValueError, OverflowError):
        examples = "today, an age such as 30m or 7d, a date such as 2026-03-01, or a time such as 2026-03-01T14:00:00Z"
        raise Invalid(f'{field}: "{text[:60]}" is not a time; give {examples}', field=field) from None
