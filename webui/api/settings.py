"""Settings of the REST framework and of the OpenAPI document."""

from appliance import __version__

# `webui.api.base.View` authenticates and reads bodies itself.
REST_FRAMEWORK: dict[str, object] = {
    "DEFAULT_AUTHENTICATION_CLASSES": [],
    "DEFAULT_PERMISSION_CLASSES": [],
    "DEFAULT_PARSER_CLASSES": [],
    "DEFAULT_RENDERER_CLASSES": ["rest_framework.renderers.JSONRenderer"],
    "DEFAULT_SCHEMA_CLASS": "webui.api.openapi.Inspector",
    "UNAUTHENTICATED_USER": None,
    "UNICODE_JSON": False,  # ASCII only, so that nothing from a guest can steer the terminal of someone with curl.
    "URL_FORMAT_OVERRIDE": None,
}

SPECTACULAR_SETTINGS: dict[str, object] = {
    "TITLE": "Fumehood",
    "DESCRIPTION": "Runs AI agents' code in microVMs, behind a default-deny, audited egress gateway.",
    "VERSION": __version__,
    "OAS_VERSION": "3.1.0",
    "SCHEMA_PATH_PREFIX": "/api/v1",
    "PREPROCESSING_HOOKS": ["webui.api.reference.only_the_api"],
    "POSTPROCESSING_HOOKS": ["webui.api.reference.complete"],
}
