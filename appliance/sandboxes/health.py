"""How the appliance is doing, for probes, metrics and the console."""

from dataclasses import dataclass

from django.db import DatabaseError
from django.db.models import Count, Sum

from appliance.errors import Unavailable
from appliance.machines.client import HostStatus
from appliance.sandboxes import host
from appliance.sandboxes.models import Sandbox
from appliance.sandboxes.states import ACTIVE, UNFINISHED
from appliance.store import bells
from appliance.store.models import Setting


@dataclass(frozen=True)
class Health:
    processes: dict[str, bool]
    host: HostStatus | None  # None while the launcher is down.
    draining: bool
    problems: list[str]


@dataclass(frozen=True)
class Load:
    counts: dict[str, int]  # By unfinished state.
    memory_mib: int
    memory_budget_mib: int


def check() -> Health:
    try:
        status = host.launcher().status()
    except Unavailable:
        status = None
    processes = {name: bells.is_listening(name) for name in ("web", "worker", "gateway")} | {"launcher": bool(status)}
    problems = [f"the {name} process is not running" for name, up in processes.items() if not up]
    try:
        draining = Setting.read("draining", False)
    except DatabaseError:
        draining = False
        problems.append("the database cannot be read")
    if host.lack_of_room():
        problems.append("the data disk is full")
    return Health(processes, status, draining, problems)


def load() -> Load:
    rows = Sandbox.objects.filter(state__in=UNFINISHED).values_list("state").annotate(Count("pk"), Sum("memory_mib"))
    counts = {str(state): 0 for state in UNFINISHED} | {state: count for state, count, _ in rows}
    memory = sum(total + count * host.VM_OVERHEAD_MIB for state, count, total in rows if state in ACTIVE)
    return Load(counts, memory, host.memory_budget_mib())
