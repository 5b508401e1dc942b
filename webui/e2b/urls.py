"""Where the E2B SDKs expect their routes: at the root, with no trailing slashes."""

from django.urls import include, path, re_path

from webui.e2b import errors, filesystem, processes, sandboxes, transfers
from webui.e2b.errors import Unsupported
from webui.e2b.views import View, control, inside, unsupported


def _no_such_call(what: str, rpc: bool = True) -> View:
    return lambda request: errors.respond(Unsupported(what or request.path[:200]), rpc)


_ONE = r"^(?:v2/)?sandboxes/(?P<id>[^/]+)"

urlpatterns = [
    re_path(r"^sandboxes/(?:[^/]+/)?metrics$", unsupported("sandbox metrics")),
    re_path(r"^(?:v2/)?sandboxes$", control(GET=sandboxes.listing, POST=sandboxes.create)),
    re_path(rf"{_ONE}$", control(GET=sandboxes.info, DELETE=sandboxes.kill)),
    re_path(rf"{_ONE}/(?:connect|resume)$", control(POST=sandboxes.connect)),
    re_path(rf"{_ONE}/timeout$", control(POST=sandboxes.set_timeout)),
    re_path(rf"{_ONE}/pause$", control(POST=sandboxes.pause)),
    re_path(rf"{_ONE}/fork$", control(POST=sandboxes.fork)),
    re_path(rf"{_ONE}/network$", unsupported("update_network", "give `network` when you create the sandbox")),
    re_path(rf"{_ONE}/paused-retention$", unsupported("set_paused_retention")),
    re_path(rf"{_ONE}/(?:logs|refreshes)$", unsupported("sandbox logs and refreshes")),
    re_path(r"^(?:sandboxes/[^/]+/)?snapshots$", unsupported("snapshots", "fork the sandbox, or build an image")),
    re_path(r"^(?:v[23]/|default-)?templates(?:/.*)?$", unsupported("managing templates", "see `fumehood image`")),
    re_path(r"^volumes(?:/.*)?$", unsupported("volumes")),
    re_path(r"^secrets(?:/.*)?$", unsupported("managing secrets by this SDK", "see `fumehood secret`")),
    path("health", inside(GET=transfers.health)),
    path("files", inside(GET=transfers.read, POST=transfers.write)),
    path("process.Process/", include(processes.urlpatterns)),
    path("filesystem.Filesystem/", include(filesystem.urlpatterns)),
    re_path(r"^(?:process\.Process|filesystem\.Filesystem)/", _no_such_call("")),
    re_path(r"^(?:execute|contexts)$", _no_such_call("the code interpreter (run_code)", rpc=False)),
]
