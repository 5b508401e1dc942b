"""Gathers the `urlpatterns` of every module in this package."""

import importlib
import pkgutil

from django.urls import re_path

from webui import api
from webui.api import problems

_modules = [found.name for found in pkgutil.iter_modules(api.__path__) if found.name != "urls"]

urlpatterns = [
    *(route for name in _modules for route in getattr(importlib.import_module(f"webui.api.{name}"), "urlpatterns", ())),
    re_path("", problems.no_route),
]
