"""What `fumehood run --artifact` makes of links on the caller's disk. The guest chose every name and every target."""

import os
from contextlib import contextmanager, suppress
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from appliance.cli.transfers import download_artifacts
from appliance.errors import Problem


def download(folder, *artifacts):
    @contextmanager
    def stream(method, route):
        yield SimpleNamespace(iter_bytes=lambda: [b"content"])

    said = []
    download_artifacts(SimpleNamespace(pages=lambda _: artifacts, stream=stream), {"id": "t"}, folder, said.append)
    return said


def link(path, target, has_content=False):
    return {"path": path, "link_target": target, "has_content": has_content}


def test_links_that_stay_inside_come_back_as_links(tmp_path):
    links = {"a/twice": "../file", "file": "a/f", "folder": "a", "broken": "gone", "loop": "loop"}
    artifacts = [link(path, target, path in ("file", "a/twice")) for path, target in links.items()]
    assert download(tmp_path, *artifacts, {"path": "a/f", "executable": True}, {"path": "plain"}) == []
    assert {path: os.readlink(tmp_path / path) for path in links} == links
    assert [os.access(tmp_path / path, os.X_OK) for path in ("a/f", "plain")] == [True, False]


@pytest.mark.parametrize("target", ["/usr/bin/python3", "../outside", "not-kept", "mine"])
def test_a_link_to_a_file_that_was_not_saved_comes_back_as_a_copy(tmp_path, target):
    (tmp_path / "mine").write_text("the caller's own")
    [said] = download(tmp_path, link("l", target, has_content=True))
    assert not (tmp_path / "l").is_symlink() and (tmp_path / "l").read_text() == "content"
    assert "saved as a copy" in said and (tmp_path / "mine").read_text() == "the caller's own"


@pytest.mark.parametrize("target", ["/etc", "..", "here/..", "theirs", "theirs/x"])
def test_any_other_link_that_leaves_is_left_out(tmp_path, target):
    (folder := tmp_path / "saved").mkdir()
    (folder / "theirs").symlink_to(tmp_path)
    [said] = download(folder, link("l", target), link("here", "."))
    assert "left out" in said and not os.path.lexists(folder / "l")


def test_a_link_that_leaves_and_comes_back_is_left_out(tmp_path):
    """It would lead elsewhere as soon as the folder was moved."""
    [said] = download(tmp_path, link("d/top", ".."), link("d/l", f"top/../{tmp_path.name}"))
    assert said.startswith("d/l ") and not os.path.lexists(tmp_path / "d/l")


NAMES = st.lists(st.sampled_from("ab"), min_size=1, max_size=3).map("/".join)
TARGETS = st.lists(st.sampled_from(["a", "b", ".", ".."]), min_size=1, max_size=3).map("/".join)
ARTIFACTS = st.builds(link, NAMES, TARGETS, st.booleans()) | st.builds(lambda path: {"path": path}, NAMES)


@settings(derandomize=True, max_examples=200, deadline=None, database=None)
@given(st.lists(ARTIFACTS, max_size=5, unique_by=lambda artifact: artifact["path"]))
def test_no_set_of_artifacts_writes_or_points_outside(tmp_path_factory, artifacts):
    top = tmp_path_factory.mktemp("links").resolve()
    (folder := top / "1/2/3/saved").mkdir(parents=True)
    with suppress(Problem, OSError):
        download(folder, *artifacts)
    found = [os.path.join(parent, name) for parent, folders, files in os.walk(top) for name in folders + files]
    assert sum(not os.path.realpath(path).startswith(str(folder)) for path in found) == 3
