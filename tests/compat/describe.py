"""Prints, as JSON, the interfaces of the Fumehood whose tree is the current folder.

It runs under any release, so it asks the running code wherever it can, and imports nothing else of this folder.
Its arguments are further Python names to look up: those that earlier releases offered.
"""

import ast
import dataclasses
import enum
import importlib
import inspect
import json
import os
import pkgutil
import re
import subprocess
import sys
import tempfile
import typing
from pathlib import Path

PACKAGES = ("appliance", "webui")
DOCUMENTED = (
    "appliance.access.callers:Caller",
    "webui.console.flows:ask",
    "webui.console.flows:confirm",
    "webui.console.flows:fill",
    "webui.console.pages:page",
)
# An event's kind is `noun.verb`. These kinds are put together when they are recorded.
EVENT_KIND = re.compile(r"[a-z]+\.([a-z_]+(ed|ing|_made)|set|reset|ok|read|written|broken|request|result)")
COMPOSED_KINDS = {
    "task": ("started", "ended", "cancelled"),
    "sandbox": ("started", "ended", "destroyed", "paused", "pause_failed", "resumed"),
}
NO_EVENTS = {"audit.tallied", "django.request"}


def modules():
    for package in PACKAGES:
        for path in sorted(Path(package).rglob("*.py")):
            if "migrations" not in path.parts and path.stem != "__main__":
                yield ".".join(path.with_suffix("").parts).removesuffix(".__init__"), ast.parse(path.read_text())


def served():
    """The OpenAPI document and the metrics, as an admin of a new site gets them."""
    from django.core.management import call_command
    from django.test import Client
    from prometheus_client.parser import text_string_to_metric_families

    from appliance.access.accounts import ensure_admin

    call_command("migrate", verbosity=0, skip_checks=True)
    client = Client(headers={"Host": "127.0.0.1", "Authorization": f"Bearer {ensure_admin()[1]}"})
    scraped = client.get("/api/v1/metrics/")
    assert scraped.status_code == 200, scraped.content
    metrics = {
        family.name: {"type": family.type, "labels": sorted({name for one in family.samples for name in one.labels})}
        for family in text_string_to_metric_families(scraped.content.decode())
    }
    return json.loads(client.get("/api/v1/openapi.json").content), metrics


def commands():
    import typer.main

    from appliance.cli.main import build

    def walk(command, name):
        context = command.context_class(command)
        yield name, [parameter(one) for one in command.params]
        for child in command.list_commands(context) if hasattr(command, "list_commands") else ():
            yield from walk(command.get_command(context, child), f"{name} {child}")

    def parameter(one):
        is_option = one.param_type_name == "option"
        kind = one.type_descriptor.annotation
        kind = typing.get_args(kind)[0] if typing.get_origin(kind) is list else kind
        listed = [member.value for member in kind] if isinstance(kind, enum.EnumType) else typing.get_args(kind)
        return {
            "flags": [*one.opts, *one.secondary_opts] if is_option else [],
            "required": one.required,
            "takes_value": not (is_option and (one.is_flag or one.count)),
            "many": one.multiple or one.nargs == -1,
            "type": "str" if listed else kind.__name__,
            "choices": sorted(map(str, listed)),
            "minimum": one.min,
            "maximum": one.max,
            "variable": one.envvar,
        }

    return dict(walk(typer.main.get_command(build()), "fumehood"))


def settings(trees):
    """The declared settings that the code reads."""
    from appliance.environment import PREFIX, VARIABLES
    from appliance.gateway.limits import Limits

    read = {f"GATEWAY_{field.name.upper()}" for field in dataclasses.fields(Limits)}
    for tree in trees.values():
        attributes = (node for node in ast.walk(tree) if isinstance(node, ast.Attribute))
        read.update(node.attr for node in attributes if ast.unparse(node.value) == "host_settings")
    return sorted(VARIABLES.keys() & {PREFIX + name for name in read})


def event_kinds(trees):
    """The kinds that the code spells, apart from where it only looks for them."""
    words = set()
    for tree in trees.values():
        looking = set()
        for node in ast.walk(tree):
            queries = isinstance(node, ast.Call) and getattr(node.func, "attr", "") in ("filter", "exclude")
            if queries or isinstance(node, ast.Compare | ast.MatchValue):
                looking.update(ast.walk(node))
            elif isinstance(node, ast.Dict):
                looking.update(node.keys)
        words.update(node.value for node in ast.walk(tree) if isinstance(node, ast.Constant) and node not in looking)
    spelled = {word for word in words if isinstance(word, str) and EVENT_KIND.fullmatch(word)} - NO_EVENTS
    return sorted(spelled | {f"{noun}.{verb}" for noun, all in COMPOSED_KINDS.items() for verb in all if verb in words})


def installer():
    """The options that install.sh's help names and its parser takes, and the playbooks with their variables."""

    def run(*arguments):
        # Outside a bundle it stops after reading its options.
        return subprocess.run(["bash", "ansible/install.sh", *arguments], capture_output=True, text=True)

    named = re.findall(r"^ +(--[a-z-]+)( [A-Z]+)?", run("--help").stdout, re.MULTILINE)
    options = [flag + (value and " VALUE") for flag, value in named if "unknown option" not in run(flag).stderr]
    plays = "".join(path.read_text() for path in Path("ansible").rglob("*.yml"))
    playbooks = [path.name for path in Path("ansible").glob("*.yml")]
    return sorted({*options, *playbooks, *re.findall(r"\bfumehood_[a-z_]+", plays)})


def python_names(trees, earlier):
    wanted = {*DOCUMENTED, *earlier}
    for name, tree in trees.items():
        if any(isinstance(node, ast.Name) and node.id == "__all__" for node in ast.walk(tree)):
            wanted.update(f"{name}:{member}" for member in importlib.import_module(name).__all__)
    found = {}
    for name in wanted:
        try:
            thing = pkgutil.resolve_name(name)
        except (ImportError, AttributeError):
            continue
        found[name] = arguments(thing)
        if inspect.isclass(thing):
            ours = [base for base in thing.__mro__ if base.__module__.startswith(PACKAGES)]
            members = {member for base in ours for member in vars(base) if not member.startswith("_")}
            found |= {f"{name}.{member}": arguments(getattr(thing, member, None)) for member in members}
            if dataclasses.is_dataclass(thing):
                found |= {f"{name}.{field.name}": None for field in dataclasses.fields(thing) if field.name[0] != "_"}
    return found


def arguments(thing):
    """Each as `name`, `name=` if it may be left out, `*name` or `**name`, with `/` and `*` as Python has them."""
    if isinstance(thing, enum.EnumType):
        return "value"  # The rest of its signature is Python's own, and differs between versions.
    try:
        signature = inspect.signature(thing)
    except (TypeError, ValueError):
        return None
    bare = [
        one.replace(annotation=one.empty, default=one.empty if one.default is one.empty else 0)
        for one in signature.parameters.values()
    ]
    return str(inspect.Signature(bare))[1:-1].replace("=0", "=")


def main():
    import django

    import appliance
    from appliance.layout import Layout

    assert Path(appliance.__file__).parent.samefile("appliance"), "another Fumehood was imported"
    with tempfile.TemporaryDirectory() as data:
        os.environ.update(FUMEHOOD_DATA=data, DJANGO_SETTINGS_MODULE="webui.settings")
        Layout(Path(data)).create()
        django.setup()
        trees, (openapi, metrics) = dict(modules()), served()
        interfaces = {
            "version": appliance.__version__,
            "openapi": openapi,
            "commands": commands(),
            "settings": settings(trees),
            "events": event_kinds(trees),
            "metrics": metrics,
            "installer": installer(),
            "python": python_names(trees, sys.argv[1:]),
        }
    json.dump(interfaces, sys.stdout)


if __name__ == "__main__":
    main()
