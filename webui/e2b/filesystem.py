"""filesystem.Filesystem: describe, list, make, move, remove and watch."""

import stat
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime

from django.urls import path

from appliance.errors import Conflict, NotFound, Problem
from appliance.machines.guest import Change, Entry
from appliance.schemas import BOOLEAN, integer, record
from webui.e2b import rpc
from webui.e2b.errors import AlreadyExists
from webui.e2b.rpc import Call, Message

_TYPES = {"file": "FILE_TYPE_FILE", "directory": "FILE_TYPE_DIRECTORY", "other": "FILE_TYPE_UNSPECIFIED"}

PATH = {"type": "string", "maxLength": 4096}
PLACE = record({"path": PATH})
WATCH = record({"path": PATH, "recursive": BOOLEAN, "includeEntry": BOOLEAN, "allowNetworkMounts": BOOLEAN})
WATCHER = record({"watcherId": {"type": "string", "maxLength": 5000}}, ["watcherId"])


def _path(message: Message) -> str:
    return message.get("path") or "."  # An empty string is left out on the wire.


def _show(entry: Entry) -> Message:
    letter = "L" if entry.link_target else "d" if entry.kind == "directory" else "-"
    shown = {
        **{name: getattr(entry, name) for name in ("name", "path", "mode", "owner", "group")},
        "type": _TYPES[entry.kind],
        "size": str(entry.size),
        "permissions": letter + stat.filemode(entry.mode)[1:],
        "modifiedTime": datetime.fromtimestamp(entry.modified, UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ"),
    }
    if entry.link_target:
        shown |= {"isSymlink": True, "symlinkTarget": entry.leads_to}
        if entry.kind == "other":
            shown["type"] = "FILE_TYPE_SYMLINK"
    return shown


def describe(call: Call, message: Message) -> Message:
    return {"entry": _show(call.space.stat(_path(message), user=call.user))}


def list_folder(call: Call, message: Message) -> Message:
    entries = call.space.listdir(_path(message), message.get("depth") or 1, user=call.user)
    return {"entries": [_show(entry) for entry in entries]}


def make_folder(call: Call, message: Message) -> Message:
    try:
        return {"entry": _show(call.space.mkdir(_path(message), user=call.user))}
    except Conflict as error:
        raise AlreadyExists(str(error)) from None


def move(call: Call, message: Message) -> Message:
    return {"entry": _show(call.space.move(message["source"], message["destination"], user=call.user))}


def remove(call: Call, message: Message) -> Message:
    try:
        call.space.remove(message["path"], user=call.user)
    except NotFound:  # The SDKs expect that removing nothing succeeds, as long as the sandbox is there.
        call.space.stat("/")
    return {}


def create_watcher(call: Call, message: Message) -> Message:
    """The id that the caller gets also carries the folder, if its events are to describe their files."""
    id = call.space.watch(_path(message), recursive=message.get("recursive", False), user=call.user)
    folder = call.space.stat(_path(message), user=call.user).path if message.get("includeEntry") else ""
    return {"watcherId": f"{id}:{folder}"}


def _events(call: Call, watcher_id: str, wait: float) -> list[Message]:
    id, _, folder = watcher_id.partition(":")
    return [_event(call, change, folder) for change in call.space.changes(id, wait)]


def _event(call: Call, change: Change, folder: str) -> Message:
    event: Message = {"name": change.name, "type": f"EVENT_TYPE_{change.kind.upper()}"}
    if folder and change.kind not in ("remove", "rename"):
        call.space.recheck()
        with suppress(NotFound):
            event["entry"] = _show(call.space.stat(f"{folder}/{change.name}"))
    return event


def watcher_events(call: Call, message: Message) -> Message:
    return {"events": _events(call, message["watcherId"], 0)}


def remove_watcher(call: Call, message: Message) -> Message:
    call.space.unwatch(message["watcherId"].partition(":")[0])
    return {}


def watch(call: Call, message: Message) -> Iterator[Message]:
    watcher = create_watcher(call, message)
    try:
        yield {"start": {}}
        while True:
            events = _events(call, watcher["watcherId"], 1)
            yield from [{"filesystem": event} for event in events] or [{"keepalive": {}}]
    finally:
        with suppress(Problem):
            remove_watcher(call, watcher)


urlpatterns = [
    path("Stat", rpc.unary(PLACE, describe)),
    path("ListDir", rpc.unary(record({"path": PATH, "depth": integer(0)}), list_folder)),
    path("MakeDir", rpc.unary(PLACE, make_folder)),
    path("Move", rpc.unary(record({"source": PATH, "destination": PATH}, ["source", "destination"]), move)),
    path("Remove", rpc.unary(record({"path": PATH}, ["path"]), remove)),
    path("CreateWatcher", rpc.unary(WATCH, create_watcher)),
    path("GetWatcherEvents", rpc.unary(WATCHER, watcher_events)),
    path("RemoveWatcher", rpc.unary(WATCHER, remove_watcher)),
    path("WatchDir", rpc.server_stream(WATCH, watch)),
]
