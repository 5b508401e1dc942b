"""The whole configuration as one document, `site.yaml`."""
