"""Routes requests to the probes, the REST API, the E2B routes and the console."""

from django.urls import include, path

from webui import probes

urlpatterns = [
    path("healthz", probes.healthz),
    path("readyz", probes.readyz),
    path("api/v1/", include("webui.api.urls")),
    path("", include("webui.e2b.urls")),
    path("", include("webui.console.urls")),
]
