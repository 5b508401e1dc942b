"""The Huey queue. It carries ids only, and may lose them: the database is the record."""

import json
import threading
from datetime import datetime
from typing import Any

from django.conf import settings
from huey import Huey
from huey.registry import Message
from huey.serializer import Serializer
from huey.storage import SqliteStorage

from appliance.store import bells

TIMES = ("eta", "expires_resolved")


class JsonSerializer(Serializer):
    """Pickle would let whoever can write the queue run code in the worker."""

    def _serialize(self, data: Message) -> bytes:
        return json.dumps(data._asdict(), default=datetime.isoformat).encode()

    def _deserialize(self, data: bytes) -> Message:
        fields = json.loads(data)
        times = {name: datetime.fromisoformat(fields[name]) for name in TIMES if fields[name]}
        return Message(**{**fields, **times, "args": tuple(fields["args"])})


class WakingStorage(SqliteStorage):
    """Idle consumer threads wait for a bell instead of polling."""

    blocking = True
    PATIENCE = 5

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, create_tables=False, **kwargs)
        self.arrivals = threading.Semaphore(0)
        bells.subscribe("queue", self.arrivals.release)

    def _create_connection(self) -> Any:
        connection = super()._create_connection()
        for statement in self.ddl:
            connection.execute(statement)
        return connection

    def enqueue(self, data: bytes, priority: float | None = None) -> None:
        super().enqueue(data, priority)
        bells.ring("queue", "worker")

    def dequeue(self) -> bytes | None:
        data = super().dequeue()
        if data is None:
            self.arrivals.acquire(timeout=self.PATIENCE)
        return data


huey = Huey(
    "fumehood",
    results=False,
    serializer=JsonSerializer(),
    storage_class=WakingStorage,
    filename=str(settings.LAYOUT.queue),
    fsync=False,
)
