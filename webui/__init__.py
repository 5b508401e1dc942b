"""The web process's interfaces: the console, the REST API and the E2B routes."""
