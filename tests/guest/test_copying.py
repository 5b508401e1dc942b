"""The agent's call behind a Dockerfile's COPY."""

import os

import pytest

from appliance.errors import Invalid, NotFound
from tests.guest.shell import sh
from tests.images.archives import entry, folder, symlink, tar

CONTEXT = "/context"


@pytest.fixture(autouse=True)
def context(guest):
    files = [entry(name, name.encode()) for name in ("a.txt", "b.txt", ".hidden.txt", "src/deep/c.py", "[id].js")]
    links = [symlink("src/link", "deep/c.py"), symlink("latest", "a.txt"), symlink("away", "/etc")]
    guest.unpack(CONTEXT, tar(*files, folder("src/empty"), entry("run", mode=0o755), *links), user="root")


@pytest.fixture
def copy(guest):
    """Copies to a place below a new folder, and lists that folder."""
    root = f"/{os.urandom(4).hex()}"

    def copy(sources, to, owner="root", mode=None, form="%n"):
        guest.copy(CONTEXT, sources, f"{root}/{to}", owner=owner, mode=mode)
        return sh(guest, f"cd {root}; find . -mindepth 1 | cut -c3- | sort | xargs stat -c '{form}'", user="root")

    copy.root = root
    return copy


@pytest.mark.parametrize(
    ("sources", "to", "made"),
    [
        (["a.txt"], "new/name", "new new/name"),
        (["a.txt"], "new/", "new new/a.txt"),
        (["*.txt", "none*"], "", ".hidden.txt a.txt b.txt"),
        (["[^ab]*.txt"], "", ".hidden.txt"),
        (["[id].js"], "", "[id].js"),
        (["**/*.py"], "", "c.py"),
        (["src"], "app", "app app/deep app/deep/c.py app/empty app/link"),
    ],
)
def test_where_files_land(copy, sources, to, made):
    assert copy(sources, to).split() == made.split()


def test_a_folder_that_exists_takes_the_file_and_keeps_what_it_has(copy, guest):
    sh(guest, f"mkdir -p {copy.root}/real/deep; cd {copy.root}; touch real/deep/old; ln -s real via", user="root")
    assert "real/a.txt" in copy(["a.txt"], "via")
    listed = copy(["src"], "via", owner="7:8", form="%n %u:%g").splitlines()
    assert {"real/deep 0:0", "real/deep/old 0:0", "real/deep/c.py 7:8", "real/empty 7:8"} <= set(listed)


def test_modes_are_kept_unless_one_is_given(copy):
    assert copy(["run"], "", form="%a") == "755"
    assert copy(["run"], "", mode=0o4700, owner="user", form="%a %U") == "4700 user"


def test_a_named_link_is_followed_only_within_the_context(copy):
    listed = copy(["latest", "away", "src"], "", form="%n %F").splitlines()
    assert {"latest regular file", "away symbolic link", "link symbolic link"} <= set(listed)


@pytest.mark.parametrize(
    ("sources", "problem", "cause"),
    [
        (["a.txt", "missing"], NotFound, "missing is not in the context"),
        (["*.md"], NotFound, r"nothing in the context matches \*.md"),
        (["*.txt"], Invalid, "must end with /"),
        (["away/passwd"], Invalid, "leads outside the context"),
    ],
)
def test_refusals_name_the_cause(copy, sources, problem, cause):
    with pytest.raises(problem, match=cause):
        copy(sources, "name")
