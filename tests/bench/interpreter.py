"""What a sandbox's first `run_code` costs, against its first `commands.run`."""

import statistics
import time

from e2b_code_interpreter import Sandbox

from appliance.machines.client import Shape
from tests.machines.launchers import eventually
from tests.system import sdk
from tests.system.appliance import Appliance

ROUNDS = 7


def await_template(appliance, agent):
    """The first sandbox of an image boots cold, and the worker then makes the snapshot that later ones start from."""
    first = agent.get(f"sandboxes/{agent.sandbox(image='code-interpreter')}/")
    agent.delete(f"sandboxes/{first['id']}/")
    shape = Shape(first["image_digest"], first["vcpus"], first["memory_mib"], first["disk_mib"])
    eventually(lambda: appliance.launcher.has_template(shape), 1200)


def measure():
    ways = {"run_code": lambda box: box.run_code("print(1)"), "commands_run": lambda box: box.commands.run("echo 1")}
    times = {name: [] for name in ways}
    with Appliance() as appliance, sdk.as_agent(appliance.agent("bench")) as agent:
        await_template(appliance, agent)
        for _ in range(ROUNDS):
            for name, run in ways.items():
                with Sandbox.create() as sandbox:
                    began = time.perf_counter()
                    run(sandbox)
                    times[name].append(1000 * (time.perf_counter() - began))
    figures = {f"first_{name}_ms": statistics.median(values) for name, values in times.items()}
    return figures | {"first_run_code_vs_command": figures["first_run_code_ms"] / figures["first_commands_run_ms"]}
