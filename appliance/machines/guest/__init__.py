"""The host's client of the agent that runs inside each VM. It trusts nothing that the agent says."""

from appliance.machines.guest.abilities import Ability
from appliance.machines.guest.client import MAX_OUTPUT_BYTES, Guest
from appliance.machines.guest.errors import (
    DiskFull,
    GuestFault,
    GuestMisbehaved,
    GuestUnreachable,
    NothingListens,
    OldAgent,
)
from appliance.machines.guest.replies import Change, Command, Entry, Exit, Output
from appliance.machines.guest.wire import Download

__all__ = [
    "MAX_OUTPUT_BYTES",
    "Ability",
    "Change",
    "Command",
    "DiskFull",
    "Download",
    "Entry",
    "Exit",
    "Guest",
    "GuestFault",
    "GuestMisbehaved",
    "GuestUnreachable",
    "NothingListens",
    "OldAgent",
    "Output",
]
