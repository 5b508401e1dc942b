"""Nothing that a release offered to programs goes or narrows."""

import json

import pytest

from tests.compat.breaks import breaks
from tests.compat.releases import RECORDS, REPOSITORY, run_with

# Differences that only correct what a release said wrongly of itself, each with the reason.
CORRECTIONS = {}


@pytest.mark.slow
@pytest.mark.parametrize("record", RECORDS, ids=lambda folder: folder.name)
def test_a_program_written_against_the_release_finds_all_that_it_used(record):
    released = json.loads((record / "interfaces.json").read_text())
    today = json.loads(run_with(REPOSITORY, "describe.py", *released["python"]))
    found = [one for one in breaks(released, today) if one not in CORRECTIONS]
    assert not found, "\n".join(found)
