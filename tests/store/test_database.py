import fcntl
import threading

import pytest
from django.db import OperationalError, connection, transaction

from appliance.store import bells, generation
from appliance.store.models import Setting

pytestmark = pytest.mark.django_db(transaction=True)


def test_commits_are_durable_and_readers_do_not_block():
    with connection.cursor() as cursor:
        assert cursor.execute("PRAGMA journal_mode").fetchone() == ("wal",)
        assert cursor.execute("PRAGMA synchronous").fetchone() == (2,)


def test_writers_take_turns_and_lose_nothing():
    def advance():
        for _ in range(25):
            with transaction.atomic():
                generation.advance()
        connection.close()

    threads = [threading.Thread(target=advance) for _ in range(8)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert generation.current() == 200


def test_a_stalled_writer_is_waited_for_only_so_long(settings, monkeypatch):
    monkeypatch.setitem(connection.settings_dict["OPTIONS"], "timeout", 0.05)
    with open(f"{settings.LAYOUT.database}.lock", "a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        with pytest.raises(OperationalError, match="another writer"), transaction.atomic():
            Setting.write("late", 1)
    monkeypatch.undo()
    with transaction.atomic():  # The turn that came too late was given back.
        Setting.write("later", 1)
    assert (Setting.read("late"), Setting.read("later")) == (None, 1)


def test_a_bell_rings_only_after_a_commit():
    bells.listen("gateway")
    assert bells.is_listening("gateway")
    assert not bells.is_listening("nobody")
    with bells.watching("generation") as wait:
        with transaction.atomic():
            generation.advance()
            assert not wait(0.05)
        assert wait(30)
