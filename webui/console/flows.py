"""The two exchanges that most pages are made of: filling in a form, and confirming an action."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from django import forms as django_forms
from django.http import HttpResponseBase, QueryDict

from appliance.access import changes, references
from appliance.access.models import Configured
from appliance.errors import Conflict, Invalid
from webui import downloads
from webui.api import reading
from webui.console import differences, forms
from webui.console.pages import Request, done, note_refusal, show

Action = Callable[[], HttpResponseBase | None]


def posted(request: Request) -> QueryDict | None:
    return request.POST.copy() if request.method == "POST" else None


def raw_body(request: Request, limit: int, what: str) -> Iterator[bytes]:
    """A file that the console's script sends as the whole body."""
    if request.content_type != downloads.BYTES:
        raise Invalid("uploading needs JavaScript; turn it on, or use the command line")
    return reading.chunks(request, limit, what)


def fill(request: Request, form: forms.Form, action: Action, template: str, **context: Any) -> HttpResponseBase:
    """The reply of `action` once the form is right. Until then, or if that is None, the form with what was typed."""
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
    """A dialog with a form, for an action that destroys nothing."""
    return confirm(request, action, heading=heading, button=button, back=back, effects=effects, form=form, danger=False)


class Why(forms.Form):
    why = django_forms.CharField(
        label="Reason", help_text="Optional. It goes in the audit trail.", required=False, max_length=1000
    )


class Versioned(forms.Form):
    """Carries the version that the person saw, so that the service can tell if somebody else got there first."""

    version = django_forms.IntegerField(widget=django_forms.HiddenInput, min_value=0)


class Editor(Versioned):
    """Edits one document, which is `current` on the server now (None if it is still to be made)."""

    overtaken: list[differences.Difference] | None = None

    def __init__(self, request: Request, current: dict[str, Any] | None, version: int, **initial: Any) -> None:
        self.current, self.current_version = current, version
        super().__init__(posted(request), initial={**self.spread(current or {}), **initial, "version": version})

    def spread(self, document: dict[str, Any]) -> dict[str, Any]:
        """The fields' values for a document."""
        return document

    def document(self) -> dict[str, Any]:
        raise NotImplementedError

    def attempt(self, action: Callable[[], Any]) -> Any:
        typed = self.document() if self.is_valid() else {}
        result = super().attempt(action)
        if isinstance(self.problem, Conflict) and self.problem.faults[0].field == "version":
            # Having been shown what they would undo, the person may save again.
            del self.errors["__all__"]
            self.overtaken = differences.between(self.current, typed)
            self.data["version"] = str(self.current_version)  # type: ignore[index]
        return result


class Named(Editor):
    """Edits a profile, a secret, a role or an account. Its name is asked for only when it is new."""

    name = forms.text("Name", "No spaces. It cannot be changed later.", required=True, code=True)
    description = forms.text("Description")

    def __init__(self, request: Request, item: Configured | None, **initial: Any) -> None:
        super().__init__(request, item.document if item else None, item.version if item else changes.NEW, **initial)
        self.item = item
        if item:
            del self.fields["name"]

    def arguments(self) -> tuple[str, dict[str, Any], int]:
        """What every `save` takes after the caller."""
        if self.item:
            return self.item.name, self.document(), self.cleaned_data["version"]
        return self.cleaned_data["name"], self.document(), changes.NEW


def outcome(change: changes.Change) -> str:
    noun, _, name = change.subject.partition(":")
    what = "the settings" if noun == "site" else f"the {noun} {name}"
    said = {"created": f"Created {what}.", "changed": f"Saved {what}."}.get(change.action, "Nothing was changed.")
    return f"{said} Note: {change.note}." if change.note else said


def delete(
    request: Request, item: Configured, remove: Callable[[int], Any], effects: Iterable[str], back: str
) -> HttpResponseBase:
    """`remove` takes the version. Afterwards the browser goes to the list of such things."""
    form = Versioned(posted(request), initial={"version": item.version})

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
