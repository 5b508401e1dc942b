"""The MCP server: a client of the REST API that offers one sandbox to a model."""
