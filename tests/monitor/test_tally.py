import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dalle_collab.monitor.branch import Branch
from dalle_collab.monitor.tally import Tally
from dalle_collab.records import Author
from tests.monitor.records import ADA, AUX, BO, CY, RUN, digest, healthy, logged, places, report, snapshot, status

LATER = 60.0


def test_steps_are_weighted_by_samples_and_never_mixed(watcher, tmp_path):
    reports = {
        ADA: [report(1, 75, 4.0), report(2, 10, 1.0), report(3, 50, 9.0)],
        BO: [report(1, 25, 8.0), report(2, 90, 2.0)],
    }
    for _ in range(2):
        watcher.refresh(snapshot(3, reports))
    first, second = logged(tmp_path)
    assert (first["loss"], second["loss"]) == pytest.approx((5.0, 1.9))
    assert [first[key] for key in ("step", "peers", "samples", "samples_per_second")] == [1, 2, 100, 100]
    assert second["learning_rate"] == RUN.optimizer.learning_rate / 2


def test_a_missing_report_holds_later_steps_for_a_while(watcher, tmp_path):
    reports = {ADA: [report(1, 75, 4.0), report(2)]}
    watcher.refresh(snapshot(2, reports))
    assert logged(tmp_path) == []
    watcher.refresh(snapshot(2, reports, time=LATER))
    watcher.refresh(snapshot(2, reports | {BO: [report(1, 25)]}, time=LATER))
    assert [(line["step"], line["reported_samples"], line["peers"]) for line in logged(tmp_path)] == [
        (1, 75, 2),
        (2, 100, 1),
    ]


def test_a_step_that_nobody_has_reported_yet_is_waited_for(watcher, tmp_path):
    watcher.refresh(snapshot(3, {ADA: [report(1), report(3)]}))
    watcher.refresh(snapshot(3, {ADA: [report(1), report(3)], BO: [report(2)]}))
    assert places(logged(tmp_path)) == [(0, 1), (0, 2), (0, 3)]


@pytest.mark.parametrize(
    ("liar", "lie"),
    [
        (CY, report(1, 50, 9.0, digest=digest("a fork"))),
        (CY, report(1, 5000, 9.0)),
        (CY, report(1, 5000, 9.0, round_samples=5100)),
        (CY, report(1, 10, 9.0)),
        (CY, report(1, 100, 9.0)),
        (CY, report(99, 100, 9.0)),
        (CY, report(1, 100, 9.0, generation=7)),
        (CY, report(0, 100, 9.0)),
        (AUX, report(1, 25, 9.0)),
    ],
)
def test_a_report_that_does_not_fit_counts_for_nothing(watcher, tmp_path, liar, lie):
    reports = {liar: [lie], ADA: [report(1, 75)], BO: [report(1, 25)]}
    for time in (0, LATER):
        watcher.refresh(snapshot(1, reports, time=time))
    assert [(line["loss"], line["samples"], line["peers"]) for line in logged(tmp_path)] == [(2.0, 100, 2)]
    assert [(one["name"], one["samples"]) for one in watcher.status()["contributors"]] == [("Ada", 75), ("Bo", 25)]


def test_a_wild_loss_or_speed_is_ignored(watcher, tmp_path):
    wild = report(1, 20, 9999.0, samples_per_second=1e12)
    watcher.refresh(snapshot(1, {ADA: [report(1, 40, 2.0)], BO: [report(1, 40, 3.0)], CY: [wild]}))
    assert [(line["loss"], line["samples_per_second"]) for line in logged(tmp_path)] == [(2.5, 80)]


def test_many_identities_on_one_invite_cannot_rewrite_the_past(watcher, tmp_path):
    clones = [Author(f"clone-{index}", CY.invite, "Cy", "trainer") for index in range(5)]
    reports = {clone: [report(1, 20, 9.0, digest=digest("false"))] for clone in clones}
    statuses = {clone: status(2, lineage=(digest("false"),)) for clone in clones} | {ADA: status(2), BO: status(2)}
    watcher.refresh(snapshot(2, reports | {ADA: [report(1, 75)], BO: [report(1, 25)]}, statuses=statuses))
    assert [line["loss"] for line in logged(tmp_path)] == [2.0]


def test_the_steps_before_a_rollback_are_kept_and_the_rollback_is_marked(watcher, tmp_path):
    watcher.refresh(healthy(3))
    watcher.refresh(snapshot(3, {ADA: [report(4, loss=50.0), report(3, generation=1)]}, generation=1))
    assert places(logged(tmp_path)) == [(0, 1), (0, 2), (0, 3), (0, 4), (1, 3)]
    assert watcher.status()["rollbacks"] == [{"generation": 1, "from_step": 4, "to_step": 2}]


any_report = st.builds(
    report,
    step=st.integers(0, 5),
    samples=st.sampled_from([1, 50, 100, 101]),
    loss=st.floats(0, 1e4),
    generation=st.integers(0, 1),
    round_samples=st.sampled_from([0, 100, 2**52]),
    samples_per_second=st.floats(0, 1e12),
)
any_reading = st.tuples(
    st.integers(0, 5),
    st.dictionaries(st.sampled_from([ADA, BO, CY]), st.lists(any_report, max_size=4)),
    st.integers(0, 1),
)


@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(st.lists(any_reading, max_size=6))
def test_whatever_is_published_each_step_closes_once_in_order(readings):
    branch, closed = Branch(), []
    tally = Tally(branch, None)
    for index, reading in enumerate(readings):
        branch.follow(seen := snapshot(*reading, time=9.0 * index))
        tally.collect(seen)
        closed += tally.close(seen.time, RUN)
    order = [(one.step.generation, one.step.step) for one in closed]
    assert order == sorted(set(order))
    assert all(0 < sum(one.shares.values()) == one.step.reported_samples <= one.step.samples for one in closed)
