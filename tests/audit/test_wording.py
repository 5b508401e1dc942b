"""An event reads as one plain statement, which says nothing twice."""

import pytest

from appliance.audit.models import Event
from webui.console import wording


@pytest.mark.parametrize(
    ("kind", "detail", "said"),
    [
        ("sandbox.ended", {"state": "destroyed", "by": "admin"}, "Sandbox destroyed|by admin"),
        ("sandbox.ended", {"state": "destroyed", "why": "destroyed by admin"}, "Sandbox destroyed|by admin"),
        ("task.ended", {"state": "cancelled", "by": "ann", "why": "stuck"}, "Task cancelled|by ann: stuck"),
        ("task.ended", {"state": "stopped", "by": "ann", "why": "suspended by ann"}, "Task stopped|suspended by ann"),
        ("task.ended", {"state": "failed", "exit_code": 2}, "Task failed|exit code 2"),
        ("task.ended", {"state": "error", "why": "no room"}, "Task ended in an error|no room"),
        ("agent.suspended", {"why": "leak", "first": {"by": "ann"}}, "Agent suspended again|leak"),
    ],
)
def test_the_title_and_the_gist(kind, detail, said):
    event = Event(kind=kind, detail=detail)
    assert f"{wording.title(event)}|{wording.gist(event)}" == said
