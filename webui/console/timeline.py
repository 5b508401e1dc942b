"""Lists all that happened to a task or a sandbox: its life cycle, and each request with its reply."""

from dataclasses import replace

from appliance.access import trail
from appliance.audit.search import Filters, Page
from appliance.errors import NotFound
from appliance.sandboxes.models import Sandbox
from webui.console import paging
from webui.console.pages import Request

SIZE = 200


def of(request: Request, work: Sandbox) -> paging.Page:
    """List the latest events, or those before the cursor, oldest first, each paired with its result or None."""
    before = paging.cursor(request)
    filters = Filters(sandbox=work.id, verdict="denied" if request.GET.get("only") == "denied" else "")
    try:
        found = trail.events(request.caller, filters, Page(before=before, limit=SIZE + 1))
    except NotFound:  # Retention has archived the event that shows whose it is.
        found = []
    page = paging.by_cursor(request, found, lambda event: event.id, SIZE)
    later = []
    if before and found:  # Replies to this page's last requests lie beyond it.
        later = trail.events(request.caller, filters, Page(after=before - 1, limit=SIZE, oldest_first=True))
    results = {event.request: event for event in (*page.rows, *later) if event.kind == "egress.result"}
    rows = [(event, results.get(event.id)) for event in reversed(page.rows) if event.kind != "egress.result"]
    return replace(page, rows=rows, words=("Latest", "Earlier"))
