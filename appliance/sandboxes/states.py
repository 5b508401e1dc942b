"""The states of tasks and sandboxes.

    queued -> starting -> running -> a final state
                 ^           |
                 |        pausing -> paused      (sandboxes only; `queued` again on resume)

Any state can reach a final one, and none leaves it. Only `running` has egress, and a workload runs no sooner.
"""

from django.db import models


class State(models.TextChoices):
    QUEUED = "queued"
    STARTING = "starting"
    RUNNING = "running"
    PAUSING = "pausing"
    PAUSED = "paused"
    SUCCEEDED = "succeeded"
    FAILED = "failed"  # The command's fault.
    TIMED_OUT = "timed_out"
    CANCELLED = "cancelled"
    DESTROYED = "destroyed"
    STOPPED = "stopped"  # By policy.
    ERROR = "error"  # The appliance's fault.


ACTIVE = (State.STARTING, State.RUNNING, State.PAUSING)
UNFINISHED = (State.QUEUED, *ACTIVE, State.PAUSED)
FINAL = tuple(state for state in State if state not in UNFINISHED)
