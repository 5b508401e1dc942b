from collections import Counter, defaultdict

from hypothesis import given, settings
from hypothesis import strategies as st

from appliance.worker.admission import Work, choose


def task(id, memory_mib=100):
    return Work(id, id[0], memory_mib, True)


def chosen(queued, active=(), concurrency=10, last_served=(), memory_mib=1000, slots=10):
    limits = defaultdict(lambda: concurrency)
    found = choose(
        queued, list(active), concurrency=limits, last_served=dict(last_served), memory_mib=memory_mib, slots=slots
    )
    return [work.id for work in found]


def test_a_backlog_does_not_starve_a_newcomer():
    backlog = [task(f"a{n}") for n in range(50)]
    assert chosen([*backlog, task("b0")], slots=3) == ["a0", "b0", "a1"]


def test_with_one_slot_owners_take_turns():
    assert chosen([task("a0"), task("b0")], last_served={"a": 7, "b": 6}, slots=1) == ["b0"]


def test_small_work_does_not_overtake_large_work_that_will_soon_fit():
    assert chosen([task("a0", 900), task("b0")], active=[task("c0", 500)]) == []


def test_work_that_waits_for_long_lived_sandboxes_holds_nobody_up():
    assert chosen([task("a0", 900), task("b0")], active=[Work("c0", "c", 500, False)]) == ["b0"]


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.lists(st.tuples(st.sampled_from("abc"), st.integers(1, 600))), st.integers(1, 4), st.integers(0, 6))
def test_no_bound_is_passed_and_each_owners_order_is_kept(asked, concurrency, slots):
    queued = [task(f"{owner}{n}", memory) for n, (owner, memory) in enumerate(asked)]
    ids = chosen(queued, concurrency=concurrency, slots=slots)
    assert len(ids) <= slots
    assert sum(work.memory_mib for work in queued if work.id in ids) <= 1000
    assert bool(ids) == bool(queued and slots)
    for owner, count in Counter(id[0] for id in ids).items():
        assert count <= concurrency
        assert [id for id in ids if id[0] == owner] == [work.id for work in queued if work.owner == owner][:count]
