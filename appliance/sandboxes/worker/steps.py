"""The Huey tasks of the life cycle. Each reads its row afresh, and is safe to lose or to repeat."""

import logging
import sqlite3
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict
from typing import Any

from django.db import DatabaseError, connection

from appliance.errors import NotFound, Unavailable
from appliance.machines.client import Shape
from appliance.sandboxes import host
from appliance.sandboxes.models import Sandbox
from appliance.sandboxes.queue import huey
from appliance.sandboxes.worker import collect, pause, provision
from appliance.sandboxes.worker.pool import pool
from appliance.store import bells

log = logging.getLogger(__name__)

POOL = "pool"

_lock = threading.Lock()
_taken_up: dict[str, bool] = {}  # What this process has queued, and whether a thread has begun it.


def is_busy(key: str) -> bool:
    return key in _taken_up


def dispatch(step: Callable[..., Any], key: str, *arguments: Any) -> None:
    """Queue a step for a sandbox, a VM or the pool, unless one is under way for it."""
    with _lock:
        if key in _taken_up:
            return
        _taken_up[key] = False
    try:
        step(key, *arguments)
    except sqlite3.Error as error:  # On a full disk, removing a VM is what makes room.
        log.warning("the queue cannot be written, so a step runs without it: %s", error)
        threading.Thread(target=_run_unqueued, args=(step, key, *arguments), daemon=True).start()


def _run_unqueued(step: Any, *arguments: Any) -> None:
    try:
        step.call_local(*arguments)
    finally:
        connection.close()


def _step(priority: int) -> Callable[[Callable[..., None]], Any]:
    def register(function: Callable[..., None]) -> Any:
        def run(key: str, *arguments: Any) -> None:
            with _lock:
                if _taken_up.get(key, True):
                    return  # An earlier worker's message. The reconciler queues what is still due.
                _taken_up[key] = True
            try:
                function(key, *arguments)
            except (Unavailable, DatabaseError, OSError) as error:
                log.warning("%s of %s will be tried again: %s", function.__name__, key, error)
                return
            finally:
                del _taken_up[key]
            bells.ring("work", "worker")

        return huey.task(name=function.__name__, priority=priority)(run)

    return register


@_step(priority=3)
def collect_task(id: str) -> None:
    collect.collect(Sandbox.objects.get(id=id))


@_step(priority=2)
def provision_sandbox(id: str) -> None:
    provision.provision(Sandbox.objects.get(id=id))


@_step(priority=2)
def pause_sandbox(id: str) -> None:
    pause.pause(Sandbox.objects.get(id=id))


@_step(priority=3)
def destroy_vm(vm_id: str) -> None:
    host.launcher().stop(vm_id)


@_step(priority=3)
def set_time_left(vm_id: str, seconds: float) -> None:
    with suppress(NotFound):
        host.launcher().set_time_left(vm_id, seconds)


@_step(priority=0)
def drop_snapshot(snapshot_id: str) -> None:
    host.launcher().drop_snapshot(snapshot_id)


@_step(priority=1)
def refill_pool(_: str, shape: dict[str, Any]) -> None:
    pool.refill(Shape(**shape))


def refill(shape: Shape) -> None:
    dispatch(refill_pool, POOL, asdict(shape))
