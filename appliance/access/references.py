"""Which objects exist, and what uses them. The apps above this one register what only they know."""

from collections.abc import Callable, Iterable
from itertools import islice

from appliance.errors import Conflict, nearest

Finder = Callable[[str, str], Iterable[str]]

# The catalogue of the secrets that the appliance itself uses, which no role or mirror can name.
OWN_SECRET = "own secret"

_finders: list[Finder] = []
_catalogues: dict[str, Callable[[], Iterable[str]]] = {}
_SHOWN = 10


def register(finder: Finder) -> None:
    """`finder(kind, name)` yields what uses a profile, secret, image or role, in words such as `task 3f9c`."""
    _finders.append(finder)


def provide(kind: str, names: Callable[[], Iterable[str]]) -> None:
    """Say where the names of all profiles, secrets, images or roles come from."""
    _catalogues[kind] = names


def names(kind: str) -> list[str]:
    return sorted(set(_catalogues.get(kind, list)()))


def missing(kind: str, name: str, known: Iterable[str]) -> str:
    return f'there is no {kind} "{name[:100]}"{nearest(name, known)}'


def not_grantable(name: str) -> str:
    return f'secret "{name}" is used by the appliance itself, and cannot be granted to a sandbox'


def users_of(kind: str, name: str, most: int = 100) -> list[str]:
    return list(islice((user for finder in _finders for user in finder(kind, name)), most))


def refuse_if_used(kind: str, name: str) -> None:
    if users := users_of(kind, name, _SHOWN + 1):
        listed = ", ".join(users[:_SHOWN]) + (" and more" if len(users) > _SHOWN else "")
        raise Conflict(f'{kind} "{name}" is in use by {listed}')
