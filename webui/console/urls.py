"""The console's addresses. They all lie under /console/, which leaves the root to the E2B SDK's routes."""

import importlib
import pkgutil

from django.http import HttpResponseBase
from django.templatetags.static import static
from django.urls import include, path, re_path
from django.views.generic import RedirectView

from appliance.errors import NotFound
from webui.console import views
from webui.console.pages import FORM, Request, page


@page(methods=FORM)
def nowhere(request: Request) -> HttpResponseBase:
    raise NotFound("the console has no page at this address")


_modules = [importlib.import_module(f"{views.__name__}.{found.name}") for found in pkgutil.iter_modules(views.__path__)]
pages = [route for module in _modules for route in module.urlpatterns]

urlpatterns = [
    re_path(r"^(?:console)?$", RedirectView.as_view(pattern_name="console:overview")),
    path("favicon.ico", RedirectView.as_view(url=static("console/icon.svg"))),
    path("console/", include(([*pages, re_path(".+/$", nowhere)], "console"))),
]
