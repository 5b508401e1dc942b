"""The routes that the E2B SDKs call. Each parses, calls the service that the REST API calls, and renders."""
