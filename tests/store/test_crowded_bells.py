import time
from contextlib import ExitStack

from appliance.store import bells


def test_a_crowd_wakes_in_turn_but_its_own_bell_wakes_one_at_once(monkeypatch):
    monkeypatch.setattr(bells, "_last_wake", 0.0)

    def ring(topic):
        for callback in bells._subscribers[topic]:
            callback()

    with ExitStack() as stack:
        waits = [stack.enter_context(bells.watching("all", f"own:{n}")) for n in range(bells.CROWD + 1)]
        ring("all")
        began = time.monotonic()
        assert all(wait(60) for wait in waits)
        assert time.monotonic() - began >= bells.CROWD * bells.CROWD_SPACING

        bells._last_wake = time.monotonic() + 60
        ring("own:0")
        assert waits[0](60)
        assert time.monotonic() < bells._last_wake
