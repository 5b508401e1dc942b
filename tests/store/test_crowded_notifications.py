import time
from contextlib import ExitStack

from appliance.store import notifications


def test_a_crowd_wakes_in_turn_but_its_own_notification_wakes_one_at_once(monkeypatch):
    monkeypatch.setattr(notifications, "_last_wake", 0.0)

    def ring(topic):
        for callback in notifications._subscribers[topic]:
            callback()

    with ExitStack() as stack:
        waits = [stack.enter_context(notifications.watching("all", f"own:{n}")) for n in range(notifications.CROWD + 1)]
        ring("all")
        began = time.monotonic()
        assert all(wait(60) for wait in waits)
        assert time.monotonic() - began >= notifications.CROWD * notifications.CROWD_SPACING

        notifications._last_wake = time.monotonic() + 60
        ring("own:0")
        assert waits[0](60)
        assert time.monotonic() < notifications._last_wake
