"""How long large changes of the configuration take, and for how long they hold the write lock.

python -m tests.bench.configuration
"""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.bench import trail
from tests.site.large import as_file, many_agents, shared_profile


def measure() -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", __spec__.name, "--report"]
        return json.loads(subprocess.check_output(command, env=trail.environment(Path(folder))))


def report() -> None:
    """Runs in a process whose Django is on an empty folder."""
    import django
    from django.conf import settings

    settings.LAYOUT.database.parent.mkdir(parents=True, exist_ok=True)
    django.setup()
    from django.core.management import call_command
    from django.db import connection, transaction

    from appliance.access.callers import Caller
    from appliance.egress import grants, profiles
    from appliance.site.apply import apply

    call_command("migrate", verbosity=0, skip_checks=True)
    system, figures = Caller.system(), {}

    def timed(name, action):
        held = []  # When the first statement under the lock began, and when it was committed.

        def note(execute, *rest):
            if connection.in_atomic_block and connection.intent.writes and not held:
                held.append(time.perf_counter())
                transaction.on_commit(lambda: held.append(time.perf_counter()))
            return execute(*rest)

        start = time.perf_counter()
        with connection.execute_wrapper(note):
            action()
        figures[f"configuration_{name}_ms"] = (time.perf_counter() - start) * 1000
        figures[f"configuration_{name}_lock_ms"] = (held[1] - held[0]) * 1000 if held else 0

    for name, file in (("shared_profile", as_file(shared_profile())), ("1000_agents", as_file(many_agents()))):
        timed(f"check_{name}", lambda file=file: apply(system, file, check=True))
        timed(f"apply_{name}", lambda file=file: apply(system, file))
    timed("add_shared_rule", lambda: profiles.add_rule(system, "shared", "deny", "h7.example"))
    timed("load_200_profiles", lambda: list(map(grants.Catalog().profile, profiles.includers("shared"))))
    print(json.dumps(figures))


if __name__ == "__main__":
    report() if "--report" in sys.argv else print(json.dumps(measure(), indent=1))
