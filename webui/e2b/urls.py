"""Where the E2B SDKs expect their routes: at the root, with no trailing slashes."""

from django.http import HttpRequest, HttpResponseBase
from django.urls import include, path, re_path

from webui.e2b import (
    errors,
    filesystem,
    interpreter,
    metrics,
    network,
    processes,
    sandboxes,
    snapshots,
    templates,
    transfers,
)
from webui.e2b.errors import Unsupported
from webui.e2b.views import control, inside, unsupported


def _no_such_call(request: HttpRequest) -> HttpResponseBase:
    return errors.respond(Unsupported(request.path[:200]), rpc=True)


_MANAGING = unsupported("managing templates", "see `fumehood image`")
_ONE = r"^(?:v2/)?sandboxes/(?P<id>[^/]+)"

urlpatterns = [
    path("sandboxes/metrics", unsupported("the metrics of several sandboxes at once", "call get_metrics on each")),
    re_path(r"^(?:v2/)?sandboxes$", control(GET=sandboxes.listing, POST=sandboxes.create)),
    re_path(rf"{_ONE}$", control(GET=sandboxes.info, DELETE=sandboxes.kill)),
    re_path(rf"{_ONE}/(?:connect|resume)$", control(POST=sandboxes.connect)),
    re_path(rf"{_ONE}/timeout$", control(POST=sandboxes.set_timeout)),
    re_path(rf"{_ONE}/pause$", control(POST=sandboxes.pause)),
    re_path(rf"{_ONE}/fork$", control(POST=sandboxes.fork)),
    re_path(rf"{_ONE}/network$", control(PUT=network.update)),
    re_path(rf"{_ONE}/metrics$", control(GET=metrics.series)),
    re_path(rf"{_ONE}/snapshots$", control(POST=snapshots.create)),
    re_path(rf"{_ONE}/paused-retention$", unsupported("set_paused_retention", "the site sets how long they are kept")),
    re_path(
        rf"{_ONE}/(?:logs|refreshes)$",
        unsupported("sandbox logs and refreshes", "see `fumehood audit`, and set_timeout"),
    ),
    path("snapshots", control(GET=snapshots.listing)),
    path("v3/templates", control(POST=templates.request_build)),
    path("templates/aliases/<name>", control(GET=templates.exists)),
    path("templates/<name>/files/<files_hash>", control(GET=templates.upload_link)),
    path("template-files", templates.upload),
    path("v2/templates/<name>/builds/<build_id>", control(POST=templates.start)),
    path("templates/<name>/builds/<build_id>/status", control(GET=templates.status)),
    re_path(r"^templates/(?:[^/]+/)?tags$", unsupported("tags of templates", "put the version in the name")),
    path("templates/<id>", control(DELETE=snapshots.delete)),
    re_path(r"^(?:v[23]/|default-)?templates(?:/.*)?$", _MANAGING),
    re_path(r"^volumes(?:/.*)?$", unsupported("volumes", "use a snapshot, or an S3 bucket with an aws: secret")),
    re_path(r"^secrets(?:/.*)?$", unsupported("managing secrets by this SDK", "see `fumehood secret`")),
    path("health", inside(GET=transfers.health)),
    path("files", inside(GET=transfers.read, POST=transfers.write)),
    path("process.Process/", include(processes.urlpatterns)),
    path("filesystem.Filesystem/", include(filesystem.urlpatterns)),
    re_path(r"^(?:process\.Process|filesystem\.Filesystem)/", _no_such_call),
    *interpreter.urlpatterns,
]
