"""The text by which a task or a sandbox is found. A request may be 1 MiB, so lists search this short form of it."""

from collections.abc import Iterable, Mapping
from hashlib import sha256
from typing import Any

SEARCHED = 4096  # Characters of the command, and as many of the labels.
PREVIEW = 300


def entry(sandbox: Any) -> dict[str, Any]:
    """Return the fields of the sandbox's `Listing`. A migration calls this too, with its own model."""
    labels = " ".join(f"{key}={value}" for key, value in sandbox.labels.items())
    command = " ".join(sandbox.command)
    parts = (sandbox.owner_name, sandbox.profile, sandbox.image, labels[:SEARCHED], command[:SEARCHED])
    return {
        "text": " ".join(parts).casefold(),
        "labels": " ".join(map(label_digest, _label_filters(sandbox.labels))),
        "command": shortened(sandbox.command, PREVIEW),
    }


def label_digest(label: str) -> str:
    """Hash `KEY` or `KEY=VALUE` to a short form that is never a part of another label's."""
    return sha256(label.encode()).hexdigest()[:20]


def _label_filters(labels: Mapping[str, str]) -> Iterable[str]:
    return [*labels, *(f"{key}={value}" for key, value in labels.items())]


def shortened(command: list[str], most: int = 4096) -> list[str]:
    """Cut a command line to about `most` characters."""
    kept: list[str] = []
    for argument in command:
        if len(argument) >= most:
            return [*kept, argument[:most] + "…"]
        kept.append(argument)
        most -= len(argument) + 1
    return kept
