"""The filters and tags that the templates may call."""
