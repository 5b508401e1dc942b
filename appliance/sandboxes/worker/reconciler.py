"""The one loop that compares the database with what runs, and sets off whatever step is due.

It keeps nothing that it could not learn again, so a new worker goes on where a killed one stopped.
"""

import copy
import logging
import time
from collections.abc import Callable
from typing import Any

from django.db import DatabaseError, transaction
from django.utils import timezone

from appliance.access import bounds
from appliance.access.models import Account
from appliance.errors import Unavailable
from appliance.machines.client import HostStatus, Shape
from appliance.sandboxes import host, services, transitions, work
from appliance.sandboxes.models import Image, Sandbox
from appliance.sandboxes.states import ACTIVE, UNFINISHED, State
from appliance.sandboxes.worker import provision, steps
from appliance.sandboxes.worker.follow import Follower, timeout_message
from appliance.sandboxes.worker.pool import pool
from appliance.sandboxes.worker.starter import Starter
from appliance.store import bells, generation

log = logging.getLogger(__name__)

TICK_SECONDS = 0.5
SURVEY_SECONDS = 2.0
YOUNG_SECONDS = 0.4
LOW_MEMORY_MIB = 512
MOST_SLOW_STEPS, MOST_SLOW_STEPS_EACH = 12, 4  # Collecting and pausing, which a guest can draw out; and for one owner.


class Reconciler:
    def __init__(self) -> None:
        self.followers: dict[str, Follower] = {}
        self.status: HostStatus | None = None  # None while the launcher does not answer.
        self.default_shape: Shape | None = None
        self.vm_ids: set[str] = set()
        self.starter = Starter()
        self.reviewed = -1
        self.surveyed = -SURVEY_SECONDS

    def run(self) -> None:
        with bells.watching("work", "generation") as wait:
            while True:
                try:
                    self.tick(time.monotonic())
                except (Unavailable, DatabaseError, OSError) as error:
                    log.warning("the worker cannot go on for now: %s", error)
                    time.sleep(TICK_SECONDS)
                except Exception:
                    log.exception("the worker's loop failed, and goes on")
                    time.sleep(TICK_SECONDS)
                wait(TICK_SECONDS)

    def tick(self, now: float) -> None:
        active = list(Sandbox.objects.filter(state__in=ACTIVE).defer("env", "labels", "image_config"))
        try:
            for sandbox in active:
                self._advance(sandbox, active, now)
            self._retire_followers(active)
            if self.status is None or now - self.surveyed >= SURVEY_SECONDS:
                self._survey(active)
                self.surveyed = now
            queue_is_empty = self.starter.admit(active, self.status.runtime) if self.status else False
            self._review()
            self._tend_pool(active, queue_is_empty)
        finally:
            self._release_vms(active)

    def _advance(self, sandbox: Sandbox, active: list[Sandbox], now: float) -> None:
        if sandbox.state == State.STARTING:
            if not steps.is_busy(sandbox.id):  # Its step was lost, or has just ended, and then this changes nothing.
                provision.recover(sandbox)
        elif sandbox.state == State.PAUSING:
            _dispatch_slow(steps.pause_sandbox, sandbox, active)
        elif sandbox.ending:
            if follower := self.followers.pop(sandbox.id, None):
                follower.spool.close()
            _dispatch_slow(steps.collect_task, sandbox, active)
        elif sandbox.is_task:
            self._follow(sandbox, now)
        elif sandbox.deadline and sandbox.deadline <= timezone.now():
            self._expire(sandbox)

    def _follow(self, task: Sandbox, now: float) -> None:
        follower = self.followers.get(task.id)
        if follower is None or not follower.is_alive():
            follower = self.followers[task.id] = Follower(copy.copy(task))
            follower.start()
        if now >= task.started_monotonic + task.timeout:
            transitions.end(task.id, State.TIMED_OUT, timeout_message(task))

    def _expire(self, sandbox: Sandbox) -> None:
        sandbox.refresh_from_db()  # Its owner may just have extended it.
        if sandbox.state != State.RUNNING or not sandbox.deadline or sandbox.deadline > timezone.now():
            return
        if sandbox.on_timeout == "pause":
            services.begin_pause(sandbox)
        else:
            transitions.finish(sandbox, State.TIMED_OUT, "its deadline passed")

    def _retire_followers(self, active: list[Sandbox]) -> None:
        for id in self.followers.keys() - {sandbox.id for sandbox in active}:
            self.followers.pop(id).spool.closed = True

    def _review(self) -> None:
        """After any change of configuration, stop the work that its owner may no longer run."""
        current = generation.current()
        if current == self.reviewed:
            return
        unfinished = Sandbox.objects.filter(state__in=UNFINISHED, ending="")
        found = list(unfinished.only("id", "kind", "owner", "profile", "secrets", "image"))
        owners = Account.objects.in_bulk({sandbox.owner_id for sandbox in found if sandbox.owner_id})
        if barred := {one.id: why for one in found if (why := work.why_not(owners.get(one.owner_id), one))}:
            with transaction.atomic():  # One commit, however long a suspended agent's queue.
                for id, why in barred.items():
                    transitions.end(id, State.STOPPED, why)
        self.reviewed = current

    def _survey(self, active: list[Sandbox]) -> None:
        """Find what was lost and what was left over. The launcher is asked first, so that nothing new looks stray."""
        launcher = host.launcher()
        try:
            self.status, machines, snapshots = launcher.status(), launcher.machines(), launcher.snapshots()
        except Unavailable:
            self.status = None
            return
        by_id = {machine.id: machine for machine in machines}
        for sandbox in active:
            if sandbox.state == State.RUNNING and not sandbox.ending:
                machine = by_id.get(sandbox.vm_id)
                if not (machine and machine.alive):
                    cause = machine.ended_because if machine else "the appliance or its host was restarted"
                    transitions.finish(sandbox, State.ERROR, f"its VM was lost: {cause}")
                elif sandbox.deadline and not sandbox.is_task:
                    wanted = sandbox.deadline.timestamp() + provision.GRACE_SECONDS
                    if abs(wanted - machine.deadline) > 10:
                        steps.dispatch(steps.set_time_left, machine.id, max(wanted - time.time(), 0))

        pool.drop({machine.id for machine in machines if not machine.alive})
        self.vm_ids |= by_id.keys()
        named = set(Sandbox.objects.filter(state__in=UNFINISHED).values_list("snapshot_id", flat=True))
        for snapshot in snapshots:
            if snapshot.id not in named:
                steps.dispatch(steps.drop_snapshot, snapshot.id)
        for id in Sandbox.objects.filter(state=State.PAUSED, deadline__lte=timezone.now()).values_list("id", flat=True):
            transitions.end(id, State.TIMED_OUT, "it was paused for longer than paused sandboxes are kept")
        too_large = Sandbox.objects.filter(state=State.QUEUED, memory_mib__gt=host.limits()["memory_mib"])
        for id in too_large.values_list("id", flat=True):
            transitions.end(id, State.ERROR, "this host no longer has the memory that it asked for")
        base = Image.objects.filter(name=bounds.DEFAULT_NAMES["image"]).first()
        self.default_shape = Shape(base.digest) if base else None

    def _tend_pool(self, active: list[Sandbox], queue_is_empty: bool) -> None:
        if self.status is None:
            return
        room = host.memory_budget_mib() - sum(sandbox.memory_mib + host.VM_OVERHEAD_MIB for sandbox in active)
        if self.status.memory_available_mib < LOW_MEMORY_MIB:
            room = 0
        shape = pool.favourite(self.default_shape)
        pool.shed(room, shape)
        quiet = queue_is_empty and _has_cpu_to_spare(active)
        if job := pool.next_job(shape, room - pool.memory_mib(), quiet):
            steps.refill(job)

    def _release_vms(self, active: list[Sandbox]) -> None:
        """Stop each VM that no row names any longer. Only this thread gives a row a VM, so `active` names them all."""
        wanted = {sandbox.vm_id for sandbox in active if sandbox.vm_id} | pool.vm_ids()
        for vm_id in self.vm_ids - wanted:
            steps.dispatch(steps.destroy_vm, vm_id)
        self.vm_ids = wanted


def _has_cpu_to_spare(active: list[Sandbox]) -> bool:
    """On a small host, making a spare would slow down the very work that has just taken one."""
    if any(sandbox.state == State.STARTING for sandbox in active):
        return False
    ages = [abs((timezone.now() - sandbox.started_at).total_seconds()) for sandbox in active if sandbox.started_at]
    return sum(age < YOUNG_SECONDS for age in ages) < max(host.starting_limit() // 2, 1)


def _dispatch_slow(step: Callable[..., Any], sandbox: Sandbox, active: list[Sandbox]) -> None:
    owners = [one.owner_name for one in active if one.state != State.STARTING and steps.is_busy(one.id)]
    if len(owners) < MOST_SLOW_STEPS and owners.count(sandbox.owner_name) < MOST_SLOW_STEPS_EACH:
        steps.dispatch(step, sandbox.id)
