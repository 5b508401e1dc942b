"""The three doors."""

from django.urls import include, path

urlpatterns = [
    path("api/v1/", include("webui.api.urls")),
    path("", include("webui.e2b.urls")),
    path("", include("webui.console.urls")),
]
