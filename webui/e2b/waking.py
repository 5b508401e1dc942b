"""Resumes a paused sandbox for a call of the SDKs: for `connect`, and for any other under `auto_resume`."""

from contextlib import suppress

from appliance.access.callers import Caller, guarded
from appliance.errors import Conflict, Unavailable
from appliance.sandboxes import lifecycle
from appliance.sandboxes.models import Sandbox
from appliance.sandboxes.states import State
from webui.streams import slot

WAIT_SECONDS = 55  # The SDKs give up on a request after 60 s.


def resumed(caller: Caller, id: str, timeout: int | None = None) -> Sandbox:
    """Return the sandbox once it runs. It may be pausing, paused, or on its way back for another call."""
    with slot(caller):
        if lifecycle.settled(caller, id, WAIT_SECONDS).state == State.PAUSED:
            with suppress(Conflict):  # Another call was quicker.
                lifecycle.resume(caller, id, timeout)
        sandbox = lifecycle.settled(caller, id, WAIT_SECONDS)
    if sandbox.state != State.RUNNING:
        raise Unavailable(f"sandbox {id} is {sandbox.state}: {sandbox.error or 'the host is busy; try again'}")
    return sandbox


def wake(caller: Caller, id: str) -> None:
    """Resume the caller's sandbox if it was created with `auto_resume`, and neither runs nor has ended."""
    sandbox = guarded(lifecycle.own)(caller, id)
    if sandbox.auto_resume and sandbox.state != State.RUNNING and not sandbox.is_final:
        resumed(caller, id)
