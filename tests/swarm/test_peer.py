"""Healthy swarms, and swarms whose members die, freeze or lag."""

import asyncio
import signal
import threading
import time
from collections import Counter
from dataclasses import replace

import hivemind
import pytest
import torch

from dalle_collab.swarm.averaging import matchmaker, planning, reducer
from dalle_collab.swarm.averaging.round import Round
from dalle_collab.swarm.sync.donor import Donor, Spool
from dalle_collab.swarm.sync.download import Download
from dalle_collab.trust.amendments import Amendment
from dalle_collab.trust.passes import Orders
from dalle_collab.util import spans
from tests.support.synthetic import PASS_SIZE, gradient_of

LARGE = ((2560, 2560), (100,))  # enough for three reducers, and for a state of several pieces


def record_steps(peer):
    peer.applied, step = [], peer.replica.step

    def recording(samples, positions, credit):
        peer.applied.append((sum(samples.values()), positions, peer.replica.vectors.update.clone()))
        step(samples, positions, credit)

    peer.replica.step = recording


def assert_true_means(peer, tolerance, **made_with):
    """Where two newcomers read the same rows, the positions do not tell how often each counted."""
    known = [(positions, mean) for samples, positions, mean in peer.applied[:] if samples == spans.count(positions)]
    assert known, "no step could be checked"
    for positions, mean in known:
        expected = gradient_of(positions, torch.empty_like(mean), **made_with)
        assert (mean - expected).norm() <= tolerance * expected.norm()


@pytest.mark.parametrize(("bits", "overlap", "tolerance"), [(32, False, 1e-6), (4, True, 0.16)])
def test_every_member_applies_the_sample_weighted_mean(swarm, bits, overlap, tolerance):
    swarm.common = {"run": {"wire_bits": bits, "overlap": overlap}}
    auxiliary = swarm.auxiliary(prepare=record_steps)
    peers = auxiliary, swarm.add(batch=1), swarm.add(batch=3, seed=1), swarm.add(batch=8, client_mode=True)
    swarm.together(*peers, steps=4)
    swarm.settle(*peers)
    assert_true_means(auxiliary, tolerance)
    assert isinstance(auxiliary.optimizer, hivemind.Optimizer)
    assert auxiliary.optimizer.local_epoch == auxiliary.step
    assert auxiliary.peer.reputation.offences() == []


def test_peers_that_hear_of_an_amendment_at_different_times_take_each_step_alike(swarm, monkeypatch):
    peers = auxiliary, early, late = swarm.auxiliary(), swarm.add(), swarm.add()
    swarm.together(*peers)

    async def no_download(*_):
        return []

    monkeypatch.setattr(Download, "run", no_download)
    amended = Orders(serial=1, amendments=[Amendment(settings={"learning_rate": 0.01, "wire_bits": 8})])
    auxiliary.gate.orders = early.gate.orders = amended
    swarm.until(lambda: early.revisions.in_force and early.step > late.step)
    early.optimizer.pause(True)
    assert not late.revisions.in_force
    late.gate.orders = amended
    swarm.until(lambda: late.revisions.in_force)
    early.optimizer.pause(False)
    swarm.together(*peers)
    swarm.settle(*peers)
    assert [peer.optimizer.opt.param_groups[0]["lr"] for peer in peers] == pytest.approx([0.01] * 3, rel=1e-3)


def test_a_lone_trainer_steps_and_its_run_ends_at_the_last_step(swarm):
    trainer = swarm.add(run={"total_steps": 3})
    swarm.until(lambda: trainer.optimizer.is_finished and len(trainer.outcomes) == 3)
    assert [outcome.head.step for outcome in trainer.outcomes] == [1, 2, 3]


@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGSTOP])
@pytest.mark.parametrize("moment", ["serve_receipt", "serve_part"])
def test_a_reducer_lost_in_a_round_costs_the_others_no_work(swarm, monkeypatch, fate, moment):
    serve, armed, struck = getattr(Round, moment), threading.Event(), threading.Event()

    async def answer_one_member_and_fail(self, channel, index):
        if not (armed.is_set() and self._me == victim.name):
            await serve(self, channel, index)
        elif channel.peer == last.name:
            await channel.hung_up()
        else:
            await serve(self, channel, index)
            victim.signal(fate)
            struck.set()

    monkeypatch.setattr(Round, moment, answer_one_member_and_fail)
    swarm.common = {"shapes": LARGE}
    first, victim, last = swarm.add(prepare=record_steps), swarm.add(), swarm.add()
    swarm.together(first, victim, last)
    armed.set()
    swarm.until(struck.is_set)
    handed_over = spans.union(*first.worker.drained[-1:], *last.worker.drained[-1:])
    swarm.together(first, last, steps=2)
    swarm.settle(first, last)
    assert spans.difference(handed_over, first.replica.progress.seen) == ()
    assert_true_means(first, 0.25)


def test_a_sender_that_reaches_only_some_reducers_counts_for_none(swarm, monkeypatch):
    swarm.common = {"shapes": LARGE, "run": {"wire_bits": 32}}
    peers = swarm.add(prepare=record_steps), swarm.add(), swarm.add(client_mode=True)
    swarm.together(*peers)
    upload = Round._upload

    async def upload_one_share(self, index, work, data):
        if self._me != peers[2].name or index == 0:
            await upload(self, index, work, data)

    monkeypatch.setattr(Round, "_upload", upload_one_share)
    swarm.until(lambda: [outcome.own_samples for outcome in peers[2].outcomes[-2:]] == [0, 0])
    swarm.settle(*peers)
    assert_true_means(peers[0], 1e-5)


def test_a_slow_trainer_holds_nobody_up_and_is_no_offender(swarm):
    auxiliary, fast, slow = swarm.auxiliary(), swarm.add(), swarm.add()
    swarm.together(auxiliary, fast, slow)
    stuck, compute = threading.Event(), slow.worker.compute
    slow.worker.compute = lambda positions: (stuck.wait(), compute(positions))
    swarm.together(auxiliary, fast, steps=6)
    assert not any(outcome.own_samples for outcome in slow.outcomes[:] if outcome.head.step > auxiliary.step - 3)
    stuck.set()
    swarm.together(auxiliary, fast, slow, steps=2)
    assert auxiliary.peer.reputation.offences() == []


def test_a_joiner_whose_download_takes_five_steps_replays_them(swarm, monkeypatch):
    auxiliary, trainer = swarm.auxiliary(), swarm.add()
    swarm.together(auxiliary, trainer)
    install, installed = Download._install, []

    def install_late(self, file, manifest):
        swarm.until(lambda: auxiliary.step >= manifest.head.step + 5)
        installed.append(manifest.head.step)
        install(self, file, manifest)

    monkeypatch.setattr(Download, "_install", install_late)
    joiner = swarm.add(seed=1)
    swarm.together(auxiliary, trainer, joiner)
    assert len(installed) == 1
    assert [outcome.head.step for outcome in joiner.outcomes[:5]] == list(range(installed[0] + 1, installed[0] + 6))


def test_a_download_is_spread_verified_and_resumed(swarm, monkeypatch):
    swarm.common = {"shapes": LARGE}
    donors = swarm.auxiliary(), swarm.add(), swarm.add()
    swarm.together(*donors)
    swarm.settle(*donors)
    send, served, outage = Spool.send, [], threading.Event()

    async def unreliable(self, channel, start, size):
        if threading.current_thread() is lying_thread:
            return await channel.send_bulk(bytes(min(size, self.size - start)))
        if len(served) >= 4 and not outage.is_set():
            return channel.close()
        served.append((start, threading.current_thread()))
        return await send(self, channel, start, size)

    async def current_thread():
        return threading.current_thread()

    lying_thread = donors[1].node.run(current_thread())
    monkeypatch.setattr(Spool, "send", unreliable)
    joiner = swarm.add("joiner", seed=1)
    swarm.until(lambda: len(served) >= 4)
    time.sleep(1)
    assert not joiner.peer.is_synced
    joiner.stop()
    outage.set()
    joiner = swarm.add("joiner", seed=1)
    swarm.settle(*donors, joiner)
    assert len(served) < len(joiner.replica.pieces) + 4
    assert len({thread for _, thread in served}) == 2


@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGSTOP])
def test_a_donor_lost_in_a_transfer_leaves_the_rest_to_the_other(swarm, monkeypatch, fate):
    serve, struck = Donor._serve_piece, threading.Event()

    async def fail_when_asked(self, channel):
        if self is victim.peer._donor:
            victim.signal(fate)
            struck.set()
        await serve(self, channel)

    monkeypatch.setattr(Donor, "_serve_piece", fail_when_asked)
    swarm.common = {"shapes": LARGE}
    auxiliary, victim = swarm.auxiliary(), swarm.add()
    swarm.together(auxiliary, victim)
    swarm.settle(auxiliary, victim)
    joiner = swarm.add(seed=1)
    swarm.together(auxiliary, joiner)
    swarm.settle(auxiliary, joiner)
    assert struck.is_set()


def test_a_peer_whose_state_differs_repairs_itself(swarm):
    peers = swarm.auxiliary(), swarm.add(), swarm.add()
    swarm.together(*peers)
    with peers[2].replica.lock:
        peers[2].replica.weights["0"][0, 0] += 1
    swarm.together(*peers, steps=2)
    swarm.settle(*peers)


def test_the_swarm_outlives_its_bootstrap_peer_and_a_newcomer_finds_the_run(swarm):
    auxiliary, trainer, other = swarm.auxiliary(name="auxiliary"), swarm.add(), swarm.add()
    swarm.together(auxiliary, trainer, other)
    swarm.until(lambda: trainer.name in (swarm.folder / "auxiliary/auxiliary.peers.json").read_text())
    auxiliary.signal(signal.SIGKILL)
    swarm.together(trainer, other, steps=10)
    auxiliary.stop()
    reached = trainer.step
    restarted = swarm.auxiliary(name="auxiliary", initial_peers=[])  # with no checkpoint, at step 0
    assert restarted.address == auxiliary.address
    newcomer = swarm.add()
    swarm.together(restarted, trainer, other, newcomer)
    assert min(outcome.head.step for outcome in newcomer.outcomes if outcome.own_samples) > reached


def test_a_frozen_leader_is_replaced_and_rejoins(swarm):
    peers = swarm.auxiliary(), swarm.add(), swarm.add()
    swarm.together(*peers)
    peers[0].signal(signal.SIGSTOP)
    swarm.together(*peers[1:], steps=3)
    reached = peers[1].replica.head
    peers[0].signal(signal.SIGCONT)
    swarm.together(*peers)
    assert peers[0].replica.descends_from(reached.digest)


def test_peers_that_come_and_go_see_each_sample_about_once(swarm):
    swarm.common = {"run": {"target_batch_size": 128, "overlap": True}, "batch": 8, "seconds": 0.08}
    auxiliary = swarm.auxiliary(prepare=record_steps)
    trainers = [swarm.add() for _ in range(3)]
    for fate in (signal.SIGKILL, None, signal.SIGKILL):
        swarm.together(auxiliary, *trainers, steps=2)
        leaver = trainers.pop(0)
        leaver.signal(fate) if fate else leaver.stop()
        trainers.append(swarm.add())
    swarm.until(lambda: not spans.difference([(0, PASS_SIZE)], auxiliary.replica.progress.seen))
    swarm.settle(auxiliary, *trainers)
    assert auxiliary.replica.head.samples < 1.05 * spans.count(auxiliary.replica.progress.seen)


def test_the_mean_reaches_everyone_through_relays_even_past_one_that_alters_it(swarm, monkeypatch):
    monkeypatch.setattr(planning, "FAN_OUT", 2)
    monkeypatch.setattr(matchmaker, "FAN_OUT", 2)
    monkeypatch.setattr(reducer, "PANEL_SIZE", 3)
    serve, served, is_armed = Round.serve_part, Counter(), threading.Event()

    async def count_and_alter(self, channel, index):
        served[self._me] += 1
        if is_armed.is_set() and self._me == relay.name and (part := await self._parts[index]):
            self._parts[index] = asyncio.Future()
            self._parts[index].set_result(replace(part, data=bytes(len(part.data))))
        await serve(self, channel, index)

    def is_shared():
        served.clear()
        swarm.together(*peers, steps=4)
        return served[relay.name] >= 0.6 * served[auxiliary.name] > 0

    monkeypatch.setattr(Round, "serve_part", count_and_alter)
    swarm.common = {"run": {"reducers": "auxiliary"}}
    auxiliary, relay = swarm.auxiliary(prepare=record_steps), swarm.add()
    peers = auxiliary, relay, *(swarm.add(client_mode=True) for _ in range(3))
    swarm.together(*peers)
    assert any(is_shared() for _ in range(3))  # on a starved machine, members give up on a relay for a while
    is_armed.set()
    swarm.until(lambda: any(relay.name in peer.peer.reputation.bad_reducers.current() for peer in peers))
    swarm.together(*peers, steps=2)
    swarm.settle(*peers)
    assert_true_means(auxiliary, 0.16)
    assert sum(one.samples for one in relay.replica.progress.credit) == relay.replica.head.samples
