import json
import logging
import shutil
from itertools import pairwise

import numpy as np
import pytest

from dalle_collab.config.run import RunSettings
from dalle_collab.config.sources import build
from dalle_collab.data import Dataset
from dalle_collab.data.shards import to_table
from dalle_collab.organiser.amend import cool_down
from dalle_collab.organiser.order_client import OrderClient
from dalle_collab.records import Head
from dalle_collab.trust.amendments import Amendment, amended_settings, with_values
from dalle_collab.trust.report import Member, Report
from dalle_collab.util.errors import Outage, UserError
from tests.data.datasets import extend_dataset, numbered_dataset
from tests.support.runs import collab, joining, serving, until
from tests.support.steering import SteeredRun, steer

HEAD = Head(generation=0, step=100, samples=6400, digest="0" * 32)


@pytest.fixture
def away(root, authority, monkeypatch):
    """The folder has been served up to step 100, and nobody serves it now."""

    def visit(_):
        raise Outage("no peer answers")

    monkeypatch.setattr(OrderClient, "_visit", visit)
    (root / "auxiliary.lock").touch()
    authority.folder.report.write_text(Report(time=0, head=HEAD, loss=2.5).model_dump_json())


def test_a_run_is_amended_moved_finished_and_extended_with_the_same_two_invites(tmp_path, hub):
    settings = "--optim", "lamb", "--total_samples", "none", "--total_steps", 10**6, "--learning_rate", 0.002
    with SteeredRun(tmp_path, hub, *settings, "--target_batch_size", 24) as run:
        assert steer(run, "--total_steps", outage_seconds=0)["steps_in_the_outage"] > 0


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--depth 2", "depth cannot change"),
        ("--weight_decay 0.3 --learning_rate 0.1", "weight_decay cannot change"),
        ("--tokenizer_path other", "tokenizer_path cannot change"),
        ("--learning_rate -1", "bad setting: learning_rate"),
        ("--heartbeat_period 50", "allreduce_timeout must be longer"),
        ("--total_steps 100", "already at step 100"),
        ("--announce_maddrs 0.0.0.0:1", "cannot dial"),
        ("", "say what to change"),
    ],
)
def test_what_cannot_be_done_is_refused_by_name_and_orders_nothing(authority, root, away, flags, message):
    with pytest.raises(UserError, match=message):
        collab("amend", root, *flags.split())
    assert authority.orders().serial == 0


def test_settings_are_checked_against_the_runs_own_and_a_repeated_amendment_is_one(authority, root, away):
    collab("amend", root, "--allreduce_timeout", 90)
    for _ in range(2):
        collab("amend", root, "--heartbeat_period", 30, "--overlap", "--depth", 1)
    assert [one.settings.keys() - {"overlap"} for one in authority.orders().amendments] == [
        {"allreduce_timeout"},
        {"heartbeat_period"},
    ]
    assert authority.charter.settings.averaging.overlap


def test_an_amendment_that_this_release_cannot_follow_says_so():
    with pytest.raises(UserError, match="too old"):
        amended_settings(RunSettings(), [Amendment(settings={"depth": 2})])


def test_data_can_only_grow_and_a_folder_with_its_own_copy_gets_the_new_shards(authority, root, away, tmp_path):
    flags = "--cache_dir", tmp_path / "cache"
    with pytest.raises(UserError, match="data can only grow"):
        collab("amend", root, "--data", numbered_dataset(tmp_path / "other"), *flags)
    grown = shutil.copytree(root / "data", tmp_path / "grown")
    before = Dataset.open(grown, tmp_path)
    extend_dataset(grown, [to_table([["new"]], np.zeros((1, before.grid_size**2), int))])
    collab("amend", root, "--data", grown, *flags)
    served = Dataset.open(authority.folder.data(), tmp_path, expected_digest=authority.charter.data_digest)
    assert (served.size, list(served.rows(len(before.shards)).captions[0])) == (before.size + 1, ["new"])


@pytest.mark.parametrize(
    "schedule",
    [
        {"total_steps": 1000, "warmup_steps": 10},
        {"total_steps": 1000, "warmup_steps": 500},
        {"total_steps": 1000, "warmup_steps": 10, "cooldown": 0.2},
        {"total_samples": 64_000, "warmup_samples": 640, "cooldown": 0.2},
    ],
)
def test_finishing_takes_the_rate_from_where_it_is_down_to_zero(schedule):
    before = build(RunSettings, schedule)
    after = with_values(before, cool_down(before, HEAD, 0.1)).optimizer
    rates = [after.learning_rate_at(step + 1, 64 * step) for step in range(100, 111)]
    assert rates[0] == pytest.approx(before.optimizer.learning_rate_at(101, 6400))
    assert all(later < earlier for earlier, later in pairwise(rates))
    assert (rates[-1], after.is_finished(109, 64 * 109), after.is_finished(110, 64 * 110)) == (0, False, True)
    assert cool_down(before, HEAD, 10) == {}


def test_status_tells_what_it_last_knew_and_which_invites_are_about_to_lapse(authority, root, away, capsys):
    authority.invite("Ada", days=3)
    authority.invite("Bo", days=1)
    authority.invite("Bo", days=None)
    capsys.readouterr()
    collab("status", root, "--json")
    status = json.loads(capsys.readouterr().out)
    assert (status["state"], status["step"], status["loss"]) == ("unreachable", 100, 2.5)
    assert [(one["name"], one["needs_renewal"]) for one in status["invites"]] == [("Ada", True), ("Bo", False)]
    collab("status", root)
    assert "Ada trainer in 3 days never renew it" in " ".join(capsys.readouterr().out.split())


def test_a_peers_own_words_cannot_steer_the_terminal(root, authority, monkeypatch, capsys):
    eve = Member(invite="eve", name="\x1b[2J", role="trainer", activity="training", device="\n", samples_per_second=1)
    monkeypatch.setattr(OrderClient, "_visit", lambda _: [Report(time=0, head=HEAD, members=(eve,), seconds_left=1e30)])
    collab("status", root)
    assert capsys.readouterr().out.splitlines()[-1].split() == ["[2J", "trainer", "training", "1.0"]


def test_a_command_that_agreed_with_the_run_still_works_after_an_amendment(authority, root, tmp_path, caplog):
    caplog.set_level(logging.INFO, "dalle_collab")
    rate = authority.charter.settings.optimizer.learning_rate
    with serving(root) as auxiliary:
        collab("amend", root, "--learning_rate", rate / 2)
        until(lambda: auxiliary.node.gate.orders.amendments)
        for typed in (rate, rate / 2):
            with joining(authority.invite("Ada"), tmp_path / "ada", run=build(RunSettings, {"learning_rate": typed})):
                pass
    assert f"Amended: learning_rate is {rate / 2:g}" in caplog.text
