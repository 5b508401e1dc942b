"""The calls of a guest's code interpreter."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

from appliance.machines.guest.abilities import Ability
from appliance.machines.guest.connections import Connections
from appliance.machines.guest.replies import Fields

LANGUAGES = ("python", "javascript", "bash")
CAUSES = ("", "interrupted", "unread", "output", "died", "no_kernel", "restarted", "removed", "failed")
_MOST_CONTEXTS = 64


@dataclass(frozen=True)
class Context:
    id: str
    language: str
    cwd: str

    @classmethod
    def parse(cls, fields: Fields) -> Self:
        return cls(fields.text("id", 64), fields.choice("language", LANGUAGES), fields.text("cwd"))


@dataclass(frozen=True)
class End:
    """How a run ended. `cause` is empty if the code came to its own end, and `killed` says that its kernel is gone."""

    cause: str
    killed: bool = False
    exit_code: int | None = None
    out_of_memory: bool = False
    why: str = ""

    @classmethod
    def parse(cls, fields: Fields) -> Self:
        exit = fields.optional("exit", lambda exit: exit)
        return cls(
            fields.choice("cause", CAUSES),
            "killed" in fields.raw,
            exit.integer("code", 0, 255) if exit else None,
            exit.flag("out_of_memory") if exit else False,
            fields.text("why") if "why" in fields.raw else "",
        )


@dataclass(frozen=True)
class Progress:
    """`count` is 0 while the run waits for its turn. `lost_state` says that the context's kernel had died before it."""

    records: bytes
    count: int
    lost_state: bool
    end: End | None


class InterpreterCalls(Connections):
    """A language's name is the id of its default context, which is made when it is first used."""

    def require(self, ability: Ability) -> None:
        raise NotImplementedError

    def contexts(self) -> list[Context]:
        self.require(Ability.CODE)
        return self._call("contexts", longest=1 << 20)[0].each("contexts", Context.parse, _MOST_CONTEXTS)

    def create_context(self, context_id: str, language: str, cwd: str | None) -> Context:
        self.require(Ability.CODE)
        return Context.parse(self._call("create_context", id=context_id, language=language, cwd=cwd)[0])

    def restart_context(self, context_id: str) -> None:
        self.require(Ability.CODE)
        self._call("restart_context", id=context_id)

    def remove_context(self, context_id: str) -> None:
        self.require(Ability.CODE)
        self._call("remove_context", id=context_id)

    def start_code(self, run_id: str, context_id: str, code: str, env: Mapping[str, str]) -> None:
        """Queue code in a context. It is interrupted unless `read_code` asks for it at least every 30 seconds."""
        self.require(Ability.CODE)
        self._call("start_code", id=run_id, context=context_id, code=code, env=dict(env))

    def read_code(self, run_id: str, offset: int, wait: float) -> Progress:
        """Return the records from `offset`, waiting up to `wait` seconds for some. The guest drops those before it."""
        fields, records = self._call("read_code", wait=wait, id=run_id, offset=offset, patience=wait)
        return Progress(records, fields.integer("count"), fields.flag("lost_state"), fields.optional("end", End.parse))

    def stop_code(self, run_id: str, *, forget: bool) -> None:
        """Interrupt a run unless it has ended. With `forget`, the rest of its output is dropped."""
        self._call("stop_code", id=run_id, forget=forget)
