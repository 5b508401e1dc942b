"""The two exchanges that most pages are made of: filling in a form, and confirming an action."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Self, TypeVar

from django import forms as django_forms
from django.contrib import messages
from django.http import HttpResponseBase, QueryDict

from appliance.access import changes, references
from appliance.access.models import Configured
from appliance.errors import Conflict, Fault, Invalid, NotFound
from webui import downloads
from webui.api import reading
from webui.console import differences, forms
from webui.console.pages import Request, done, note_refusal, show

Action = Callable[[], HttpResponseBase | None]
Item = TypeVar("Item", bound=Configured)
MOST_WARNINGS = 10


def posted(request: Request) -> QueryDict | None:
    return request.POST.copy() if request.method == "POST" else None


def raw_body(request: Request, limit: int, what: str) -> Iterator[bytes]:
    """Read a file that the console's script sends as the whole body."""
    if request.content_type != downloads.BYTES:
        raise Invalid("uploading needs JavaScript; turn it on, or use the command line")
    return reading.chunks(request, limit, what)


def fill(request: Request, form: forms.Form, action: Action, template: str, **context: Any) -> HttpResponseBase:
    """Return the reply of `action` if the form is valid. Otherwise, or if that is None, show the form as typed."""
    if (response := form.attempt(action)) is not None:
        return response
    if form.problem:
        note_refusal(request, form.problem)
    return show(request, template, form.status, form=form, **context)


def confirm(
    request: Request,
    action: Action,
    *,
    heading: str,
    button: str,
    back: str,
    effects: Iterable[str] = (),
    form: forms.Form | None = None,
    danger: bool = True,
    obstacles: Iterable[str] = (),
) -> HttpResponseBase:
    """Say what `action` will affect, in a dialog or on a page, and run it on POST. `obstacles` stand in its way."""
    return fill(
        request,
        form or forms.Form(posted(request)),
        action,
        "confirm",
        layout="console/parts/dialog.html" if request.htmx else "console/parts/sheet.html",
        heading=heading,
        button=button,
        back=back,
        effects=[effect for effect in effects if effect],
        danger=danger,
        obstacles=list(obstacles),
    )


def ask(
    request: Request, action: Action, heading: str, button: str, back: str, effects: Iterable[str], form: forms.Form
) -> HttpResponseBase:
    """Show a dialog with a form, for an action that destroys nothing."""
    return confirm(request, action, heading=heading, button=button, back=back, effects=effects, form=form, danger=False)


class Why(forms.Form):
    why = django_forms.CharField(
        label="Reason", help_text="Optional. It goes in the audit trail.", required=False, max_length=1000
    )


def edited(request: Request, name: str, get: Callable[[str], Item]) -> Item | None:
    """Find what an editor is about. It is None if new, or deleted while the form was open, which `Named` then says."""
    try:
        return get(name) if name else None
    except NotFound:
        if request.method == "POST":
            return None
        raise


class Versioned(forms.Form):
    """Acts only on the version that the person saw. If there is a newer one it says so, and may then be sent again."""

    version = django_forms.IntegerField(widget=django_forms.HiddenInput, min_value=0)
    # Versions start again when a name is reused, but primary keys do not.
    pk = django_forms.IntegerField(widget=django_forms.HiddenInput, required=False)

    stale = False

    def __init__(self, request: Request, version: int, pk: int | None = None, /, **initial: Any) -> None:
        super().__init__(posted(request), initial={**initial, "version": version, "pk": pk})

    @classmethod
    def of(cls, request: Request, item: Configured) -> Self:
        return cls(request, item.version, item.pk)

    def is_stale(self) -> bool:
        seen, now = self.cleaned_data, self.initial
        return seen["version"] != now["version"] or seen["pk"] not in (None, now["pk"])

    def attempt(self, action: Callable[[], Any]) -> Any:
        if not self.is_valid():
            return None
        if not self.is_stale():
            result = super().attempt(action)
            # The service checks again under the write lock, for a change since this request read the object.
            if not (isinstance(self.problem, Conflict) and self.problem.faults[0].field == "version"):
                return result
            del self.errors["__all__"]
        self.catch_up()
        return None

    def catch_up(self) -> None:
        """Have the page say that the form was stale, and carry the current version from here on."""
        self.stale, self.status = True, Conflict.status
        for name in ("version", "pk"):
            self.data[name] = self.initial[name]  # type: ignore[index]


class Editor(Versioned):
    """Edits one document, which is `current` on the server (None if there is none)."""

    overtaken: list[differences.Difference] | None = None

    def __init__(
        self, request: Request, current: dict[str, Any] | None, version: int, pk: int | None = None, /, **initial: Any
    ) -> None:
        self.current = current
        super().__init__(request, version, pk, **{**self.spread(current or {}), **initial})

    def spread(self, document: dict[str, Any]) -> dict[str, Any]:
        """Give the fields' values for a document."""
        return document

    def document(self) -> dict[str, Any]:
        raise NotImplementedError

    def attempt(self, action: Callable[[], Any]) -> Any:
        result = super().attempt(action)
        if self.stale and self.current is not None:
            self.overtaken = differences.between(self.current, self.saved_as())
        return result

    def saved_as(self) -> dict[str, Any]:
        """Give the whole document as saving would leave it."""
        return self.document()


class Named(Editor):
    """Edits a profile, a secret, a role or an account. Its name is asked for only when it is new."""

    name = forms.text("Name", "No spaces. It cannot be changed later.", required=True, code=True)
    description = forms.text("Description")

    def __init__(self, request: Request, item: Configured | None, **initial: Any) -> None:
        state = (item.document, item.version, item.pk) if item else (None, changes.NEW, None)
        super().__init__(request, *state, **initial)
        self.item = item
        addressed = request.resolver_match.kwargs.get("name", "") if request.resolver_match else ""
        self.deleted = bool(addressed) and not item
        if item:
            del self.fields["name"]
        elif self.deleted and self.is_bound:
            self.data.setdefault("name", addressed)  # type: ignore[attr-defined]

    def is_stale(self) -> bool:
        return bool(self.item or self.deleted) and super().is_stale()

    def attempt(self, action: Callable[[], Any]) -> Any:
        # This comes before other errors, since it may be their cause: a new secret needs a value.
        if self.deleted and self.errors and self.cleaned_data.get("version"):
            self.catch_up()
        return super().attempt(action)

    def saved_as(self) -> dict[str, Any]:
        return (self.current or {}) | self.document()

    def arguments(self) -> tuple[str, dict[str, Any], int]:
        """Give what every `save` takes after the caller."""
        if self.item:
            return self.item.name, self.document(), self.cleaned_data["version"]
        return self.cleaned_data["name"], self.document(), changes.NEW


def outcome(change: changes.Change) -> str:
    noun, _, name = change.subject.partition(":")
    what = "the settings" if noun == "site" else f"the {noun} {name}"
    said = {"created": f"Created {what}.", "changed": f"Saved {what}."}.get(change.action, "Nothing was changed.")
    return f"{said} Note: {change.note}." if change.note else said


def saved(request: Request, change: changes.Change, route: str, *arguments: Any) -> HttpResponseBase:
    """Say what a save did and what it warns of, and go to `route`."""
    response = done(request, outcome(change), route, *arguments)
    warn(request, change.warnings)
    return response


def warn(request: Request, warnings: Sequence[Fault | str]) -> None:
    for warning in warnings[:MOST_WARNINGS]:
        messages.warning(request, str(warning))
    if len(warnings) > MOST_WARNINGS:
        messages.warning(request, f"There are {len(warnings):,} warnings in all.")


def delete(
    request: Request, item: Configured, remove: Callable[[int], Any], effects: Iterable[str], back: str
) -> HttpResponseBase:
    """Confirm a deletion, call `remove` with the version, and go to the list of such things."""
    form = Versioned.of(request, item)

    def action() -> HttpResponseBase:
        remove(form.cleaned_data["version"])
        return done(request, f"Deleted the {item.noun} {item.name}.", f"{item.noun}s")

    return confirm(
        request,
        action,
        heading=f"Delete the {item.noun} {item.name}?",
        button=f"Delete {item.noun}",
        back=back,
        effects=effects,
        form=form,
        obstacles=references.users_of(item.noun, item.name, 20),
    )
