"""The routes that the E2B SDK calls."""
