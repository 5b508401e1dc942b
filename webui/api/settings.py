"""Settings of the REST framework."""

REST_FRAMEWORK: dict[str, object] = {}
