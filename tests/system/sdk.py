"""Points the E2B SDKs at an appliance."""

from contextlib import contextmanager

import pytest


def variables(agent):
    return {"E2B_API_KEY": agent.token, "E2B_API_URL": agent.url, "E2B_SANDBOX_URL": agent.url}


@contextmanager
def as_agent(agent):
    with pytest.MonkeyPatch.context() as patch:
        for name, value in variables(agent).items():
            patch.setenv(name, value)
        yield agent
