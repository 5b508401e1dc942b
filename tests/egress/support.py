"""Sets profiles up for tests."""

from appliance.access import plans
from appliance.egress import profiles


def save_profiles(caller, documents):
    """Save profiles that may include each other, as a site file does."""
    return plans.carry_out(caller, lambda plan: profiles.stage_all(plan, documents))
