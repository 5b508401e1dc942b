"""Tells a guest that is broken from a guest that rightly says no.

A `GuestFault` means that the outcome of the call is unknown. Any other `Problem` is a working agent's answer:
`NotFound`, `Conflict`, `Invalid`, `TooMany`, `DiskFull` or `NothingListens`.
"""

from appliance.errors import Conflict, Invalid, NotFound, Problem, TooLarge, TooMany, Unavailable
from appliance.logs import printable


class GuestFault(Unavailable):
    code = "guest_fault"


class GuestUnreachable(GuestFault):
    """No connection, a broken one, or no answer in time. It may pass."""


class GuestMisbehaved(GuestFault):
    """An answer that a working agent does not give."""


class OldAgent(Conflict):
    """The agent is an earlier release's, and lacks what was asked of it. Nothing was done."""

    code = "old_guest_agent"


class DiskFull(TooLarge):
    code = "sandbox_disk_full"


class NothingListens(Problem):
    """No program in the guest took a connection to the port."""

    status, code = 502, "nothing_listens"


_REFUSALS: dict[str, type[Problem]] = {
    "not_found": NotFound,
    "conflict": Conflict,
    "invalid": Invalid,
    "too_many": TooMany,
    "disk_full": DiskFull,
    "nothing_listens": NothingListens,
}


def refusal(code: object, message: object) -> Problem:
    """The exception for an error that the agent reported, with its words made safe to show."""
    text = printable(message[:500]) if isinstance(message, str) else "no reason given"
    if isinstance(code, str) and code in _REFUSALS:
        return _REFUSALS[code](text)
    return GuestMisbehaved(f"the sandbox's agent failed: {text}")
