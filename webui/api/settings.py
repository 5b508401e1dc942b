"""Settings of the REST framework and of the OpenAPI document."""

from appliance import __version__

REST_FRAMEWORK: dict[str, object] = {
    "DEFAULT_AUTHENTICATION_CLASSES": ["webui.api.admission.BearerAuthentication"],
    "DEFAULT_THROTTLE_CLASSES": ["webui.api.admission.TokenThrottle"],
    "DEFAULT_PERMISSION_CLASSES": ["webui.api.admission.RolePermission"],
    "EXCEPTION_HANDLER": "webui.api.problems.handle",
    "DEFAULT_PARSER_CLASSES": [],  # `View.body` reads a body within limits, and only when the route asks for it.
    "DEFAULT_RENDERER_CLASSES": ["rest_framework.renderers.JSONRenderer"],
    "DEFAULT_SCHEMA_CLASS": "webui.api.openapi.Inspector",
    "DATETIME_FORMAT": None,  # The renderer writes all times, those in stored documents included.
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
