"""The life cycle of tasks and sandboxes: its states, and the table of the moves between them.

`transitions.move` refuses a move that is not in the table, or that would break one of these invariants:

1. Nothing leaves a final state, and a row has `ended_at` exactly when it is in one.
2. A row names a VM exactly while it is starting, running or pausing. A VM that no row names is removed.
3. A pausing or paused sandbox names a snapshot, and a running or final one names none.
4. Only a running task is `ending`, and only towards a final state that the table allows it.

Only a row that is running and not ending has egress, and no workload runs before `running` is committed.
"""

from django.db import models


class Kind(models.TextChoices):
    TASK = "task"
    SANDBOX = "sandbox"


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

_TASK_CUT_SHORT = {State.CANCELLED, State.STOPPED, State.ERROR}
_SANDBOX_CUT_SHORT = {State.DESTROYED, State.STOPPED, State.ERROR}

MOVES: dict[str, dict[str, set[State]]] = {
    Kind.TASK: {
        State.QUEUED: {State.STARTING, *_TASK_CUT_SHORT},
        State.STARTING: {State.RUNNING, State.QUEUED, *_TASK_CUT_SHORT},  # A start that fails is queued again.
        State.RUNNING: {State.SUCCEEDED, State.FAILED, State.TIMED_OUT, *_TASK_CUT_SHORT},
    },
    Kind.SANDBOX: {
        # A resume that cannot be carried out goes back to `paused`, and a pause that fails goes back to `running`.
        State.QUEUED: {State.STARTING, State.PAUSED, *_SANDBOX_CUT_SHORT},
        State.STARTING: {State.RUNNING, State.QUEUED, State.PAUSED, *_SANDBOX_CUT_SHORT},
        State.RUNNING: {State.PAUSING, State.TIMED_OUT, *_SANDBOX_CUT_SHORT},
        State.PAUSING: {State.PAUSED, State.RUNNING, State.TIMED_OUT, *_SANDBOX_CUT_SHORT},
        State.PAUSED: {State.QUEUED, State.TIMED_OUT, *_SANDBOX_CUT_SHORT},
    },
}

# Under which of a sandbox's timings the time in each state is counted.
PHASES: dict[str, str] = {
    State.QUEUED: "queued",
    State.STARTING: "starting",
    State.RUNNING: "running",
    State.PAUSING: "running",
    State.PAUSED: "paused",
}
