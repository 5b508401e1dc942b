"""The one loop that compares the database with what runs, and sets off whatever step is due.

It keeps nothing that it could not learn again, so a new worker goes on where a killed one stopped.
"""

import logging
import time
from itertools import count

from django.db import DatabaseError
from django.utils import timezone

from appliance.access import bounds
from appliance.access.models import Account
from appliance.errors import Unavailable
from appliance.machines.client import HostStatus, Shape
from appliance.sandboxes import host, services, transitions
from appliance.sandboxes.models import Image, Sandbox, new_id
from appliance.sandboxes.states import ACTIVE, UNFINISHED, State
from appliance.sandboxes.worker import admission, provision, steps
from appliance.sandboxes.worker.follow import Follower, timeout_message
from appliance.sandboxes.worker.pool import pool
from appliance.store import bells, generation

log = logging.getLogger(__name__)

TICK_SECONDS = 0.5
SURVEY_SECONDS = 2.0
LOW_MEMORY_MIB = 512


class Reconciler:
    def __init__(self) -> None:
        self.followers: dict[str, Follower] = {}
        self.status: HostStatus | None = None  # None while the launcher does not answer.
        self.default_shape: Shape | None = None
        self.vm_ids: set[str] = set()
        self.last_served: dict[str, int] = {}
        self.turns = count(1)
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
        for sandbox in active:
            self._advance(sandbox, now)
        self._retire_followers(active)
        if self.status is None or now - self.surveyed >= SURVEY_SECONDS:
            self._survey(active)
            self.surveyed = now
        queue_is_empty = self._admit(active)
        self._review()
        self._tend_pool(active, queue_is_empty)
        self._release_vms(active)

    def _advance(self, sandbox: Sandbox, now: float) -> None:
        if sandbox.state == State.STARTING:
            if not steps.is_busy(sandbox.id):  # Its step was lost, or has just ended, and then this changes nothing.
                provision.requeue(sandbox, "the worker was interrupted")
        elif sandbox.state == State.PAUSING:
            steps.dispatch(steps.pause_sandbox, sandbox.id)
        elif sandbox.ending:
            if follower := self.followers.pop(sandbox.id, None):
                follower.spool.close()
            steps.dispatch(steps.collect_task, sandbox.id)
        elif sandbox.is_task:
            self._follow(sandbox, now)
        elif sandbox.deadline and sandbox.deadline <= timezone.now():
            self._expire(sandbox)

    def _follow(self, task: Sandbox, now: float) -> None:
        follower = self.followers.get(task.id)
        if follower is None or not follower.is_alive():
            follower = self.followers[task.id] = Follower(task)
            follower.start()
        if now >= follower.expires:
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

    def _admit(self, active: list[Sandbox]) -> bool:
        """Start what fits, adding it to `active`. Returns whether nothing was queued."""
        rows = Sandbox.objects.filter(state=State.QUEUED).order_by("number")
        queued = [_work(*row) for row in rows.values_list("id", "owner_name", "memory_mib", "kind")]
        if not queued or self.status is None:
            return not queued
        limits = host.limits()
        owners = {one.name: one for one in Account.objects.filter(name__in={work.owner for work in queued})}
        starting = sum(sandbox.state == State.STARTING for sandbox in active)
        for work in admission.choose(
            [work for work in queued if work.owner in owners and not steps.is_busy(work.id)],
            [_work(one.id, one.owner_name, one.memory_mib, one.kind) for one in active],
            concurrency={name: bounds.limit(one.role, "concurrent", limits) or 0 for name, one in owners.items()},
            last_served=self.last_served,
            memory_mib=host.memory_budget_mib(),
            slots=min(host.starting_limit() - starting, limits["concurrent"] - len(active)),
        ):
            sandbox = Sandbox.objects.get(id=work.id)
            owner = owners[work.owner] if owners[work.owner].pk == sandbox.owner_id else None
            if why := bounds.why_not(owner, sandbox.profile, sandbox.secrets, sandbox.image):
                transitions.end(sandbox.id, State.STOPPED, why)
            elif sandbox.state == State.QUEUED and self._claim(sandbox, self.status.runtime):
                self.last_served[work.owner] = next(self.turns)
                active.append(sandbox)
        return False

    def _claim(self, sandbox: Sandbox, runtime: str) -> bool:
        spare = None if sandbox.snapshot_id else pool.claim(sandbox.shape)
        claimed = transitions.move(
            sandbox,
            state=State.STARTING,
            vm_id=spare or new_id(),
            start_kind="pool" if spare else "",
            runtime=runtime,
            attempts=sandbox.attempts + 1,
            claimed_at=timezone.now(),
        )
        if claimed:
            steps.dispatch(steps.provision_sandbox, sandbox.id)
        return claimed

    def _review(self) -> None:
        """After any change of configuration, stop the work that its owner may no longer run."""
        current = generation.current()
        if current == self.reviewed:
            return
        unfinished = Sandbox.objects.filter(state__in=UNFINISHED, ending="")
        rows = list(unfinished.values_list("id", "owner", "profile", "secrets", "image"))
        owners = Account.objects.in_bulk({row[1] for row in rows if row[1]})
        for id, owner, profile, secrets, image in rows:
            if why := bounds.why_not(owners.get(owner), profile, secrets, image):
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
                        launcher.set_deadline(machine.id, wanted)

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
        quiet = queue_is_empty and not any(sandbox.state == State.STARTING for sandbox in active)
        if job := pool.next_job(shape, room - pool.memory_mib(), quiet):
            steps.refill(job)

    def _release_vms(self, active: list[Sandbox]) -> None:
        """Stop each VM that no row names any longer. Only this thread gives a row a VM, so `active` names them all."""
        wanted = {sandbox.vm_id for sandbox in active if sandbox.vm_id} | pool.vm_ids()
        for vm_id in self.vm_ids - wanted:
            steps.dispatch(steps.destroy_vm, vm_id)
        self.vm_ids = wanted


def _work(id: str, owner: str, memory_mib: int, kind: str) -> admission.Work:
    return admission.Work(id, owner, memory_mib + host.VM_OVERHEAD_MIB, kind == "task")
