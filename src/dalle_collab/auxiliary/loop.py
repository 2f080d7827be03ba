"""The auxiliary peer's loop. Averaging goes on in the background; this looks after what the steps leave behind."""

import asyncio
import logging
import shutil
from contextlib import ExitStack
from typing import TYPE_CHECKING

from dalle_collab.auxiliary.guard import MAX_ROLLBACKS, Guard, most_have_diverged
from dalle_collab.auxiliary.reporter import Reporter
from dalle_collab.checkpoint import Checkpoint
from dalle_collab.checkpoint.naming import Place
from dalle_collab.config.auxiliary import AuxiliarySettings
from dalle_collab.config.run import RunSettings
from dalle_collab.records import Evaluation, Notice
from dalle_collab.replica.outcome import Outcome
from dalle_collab.runtime.checkpointer import Checkpointer
from dalle_collab.runtime.event_log import EventLog
from dalle_collab.swarm.admission.file_service import serve_files
from dalle_collab.swarm.membership.observer import evaluations_on, gather_news
from dalle_collab.swarm.net.addresses import is_loopback
from dalle_collab.task import TrainingTask
from dalle_collab.trust.report import Milestone
from dalle_collab.util import liveness
from dalle_collab.util.errors import UserError
from dalle_collab.util.files import staged

if TYPE_CHECKING:
    from dalle_collab.auxiliary.publisher import Publisher

log = logging.getLogger(__name__)

_EVALUATION_POLL_SECONDS = 15.0


def serve(run: RunSettings, settings: AuxiliarySettings) -> None:
    with TrainingTask(run, settings, "auxiliary") as task:
        Auxiliary(task, settings).run()


class Auxiliary:
    def __init__(self, task: TrainingTask, settings: AuxiliarySettings) -> None:
        self._task, self._settings, self._node = task, settings, task.membership.node
        self._events = EventLog(task)
        root = settings.local_path or settings.output_dir / "checkpoints"
        if task.growing_data:
            self._node.run(serve_files(self._node.transport, task.growing_data.open_file))
        self._checkpointer = Checkpointer(task, root, settings.save_checkpoint_step_interval, self._events.hooks)
        self._guard = Guard(root / "guard.json")
        self._publisher = self._make_publisher()
        if resumed := self._resume():
            self._note_saved(resumed)
        self._generation, self._unheeded_order = task.replica.head.generation, 0
        self._optimizer = task.swarm_optimizer(None, reduces=settings.assist_in_averaging)
        self._reporter = Reporter(task, self._optimizer.peer, self._checkpointer.store, self._last_upload)
        if charter_service := task.membership.charter_service:
            charter_service.report = self._reporter.report
        if task.run.evaluator is None:
            self._checkpointer.evaluate_in_background("cpu", self._publish_evaluation)

    def run(self) -> None:
        with ExitStack() as stack:
            stack.enter_context(self._events)
            stack.callback(self._reporter.write)
            stack.callback(self._save)
            stack.enter_context(self._optimizer)
            self._post_notice()
            self._say_how_to_join()
            if self._task.run.evaluator:
                self._node.keep_running(self._keep_evaluations())
            if self._publisher:
                board, evaluator = self._optimizer.peer.roster.board, self._task.run.evaluator
                self._publisher.start(lambda: self._node.run(gather_news(board, self._node.gate, evaluator)))
                stack.callback(self._publisher.stop)
            while True:
                self._node.soon(liveness.beat, self._settings.stall_timeout)
                self._optimizer.step()
                self._reporter.note(outcomes := self._optimizer.take_outcomes())
                for outcome in outcomes:
                    self._events.record(outcome)
                    if self._publisher:
                        self._publisher.add_loss(outcome.head.step, outcome.loss)
                    self._watch(outcome)
                self._check_state()
                if self._checkpointer.is_due():
                    self._save()
                self._obey_rollback_order()
                if self._task.growing_data:
                    self._task.growing_data.refresh()
                self._post_notice()

    def _last_upload(self) -> Milestone | None:
        return self._publisher.last_upload if self._publisher else None

    def _make_publisher(self) -> Publisher | None:
        settings, run = self._settings, self._task.identity
        if settings.repo_url is None:
            return None
        from dalle_collab.auxiliary.hub import Repository
        from dalle_collab.auxiliary.publisher import Publisher

        repository = Repository(settings.repo_url, settings.private, run, settings.resume_from == settings.repo_url)
        return Publisher(repository, self._checkpointer.store, run, settings.upload_interval, settings.license)

    def _resume(self) -> Checkpoint | None:
        """From the later of this peer's checkpoints and the Hub's or, with neither, from `resume_from`."""
        liveness.beat(float("inf"))  # a download may take an hour, and the Hub's client has timeouts of its own
        if self._publisher:
            self._publisher.recover()
        if (resumed := self._checkpointer.resume()) or not (source := self._settings.resume_from):
            return resumed
        theirs = Checkpoint.open(source, self._settings.cache_dir)
        if not theirs.has("optimizer") or "progress" not in theirs.extra:
            raise UserError(f"{source} has no optimizer state to resume; start from it with --initial_weights")
        theirs.verify()
        with staged(copy := self._checkpointer.store.root / str(Place(theirs.generation, theirs.step))) as draft:
            shutil.copytree(theirs.folder, draft)
        try:
            return self._checkpointer.resume()
        except UserError:
            shutil.rmtree(copy)
            raise UserError(f"{source} is of another model, experiment_prefix or data than this run") from None

    def _say_how_to_join(self) -> None:
        addresses = [address for address in self._node.addresses if not is_loopback(address)] or self._node.addresses
        if self._node.gate.organiser:
            log.info("Serving the run at %s. Let volunteers in with dalle-collab invite", " ".join(addresses))
            return
        flags = " ".join(addresses) + ("" if self._settings.authorize else " --authorize False")
        print(f"To join, run dalle-train with this run's settings and --initial_peers {flags}", flush=True)

    def _save(self) -> None:
        if self._settings.store_checkpoints and self._optimizer.peer.is_synced:
            self._checkpointer.protected = self._guard.protected + (
                self._publisher.protected if self._publisher else []
            )
            if checkpoint := self._checkpointer.save():
                self._note_saved(checkpoint)

    def _note_saved(self, checkpoint: Checkpoint) -> None:
        self._guard.saved(checkpoint.generation, checkpoint.step)
        if self._publisher:
            self._publisher.submit(checkpoint)

    def _publish_evaluation(self, evaluation: Evaluation) -> None:
        self._optimizer.publish(evaluation, self._settings.statistics_expiration)
        self._node.soon(self._optimizer.peer.history.add_evaluation, evaluation)
        if self._publisher:
            self._publisher.stir()

    async def _keep_evaluations(self) -> None:
        """Those of a trainer that evaluates, which stay posted only until its next."""
        peer = self._optimizer.peer
        while True:
            peer.roster.board.poll(Evaluation)
            await asyncio.sleep(_EVALUATION_POLL_SECONDS)
            for evaluation in evaluations_on(peer.roster.board, self._node.gate, self._task.run.evaluator):
                peer.history.add_evaluation(evaluation)

    def _post_notice(self) -> None:
        self._optimizer.publish(
            Notice(
                settings=self._task.run,
                fingerprint=self._task.identity,
                offences=tuple(self._optimizer.peer.reputation.offences()[-256:]),
                halted=self._guard.memory.halted,
                orders=self._node.gate.signed_orders,
                keeps_checkpoints=self._settings.store_checkpoints,
                checkpoint=self._checkpointer.latest,
            )
        )

    def _watch(self, outcome: Outcome) -> None:
        is_current = outcome.head.generation == self._generation == self._task.replica.head.generation
        if is_current and outcome.is_finite and (trouble := self._guard.observe(outcome.loss)):
            self._recover(trouble)

    def _check_state(self) -> None:
        """A download changes it too, with no step to show for it."""
        replica = self._task.replica
        if replica.head.generation != self._generation:
            self._generation = replica.head.generation
            self._guard.start_afresh()
        if self._optimizer.peer.is_synced and not replica.is_finite:
            self._recover("the weights are not finite")
        elif most_have_diverged(self._optimizer.peer.roster.by_author, replica.head):
            self._recover("the trainers' gradients are not finite")

    def _recover(self, trouble: str) -> None:
        if self._guard.memory.halted:
            return
        store, good, step = self._checkpointer.store, self._guard.memory.last_good, self._task.replica.head.step
        checkpoint = (good and store.at(good[1], good[0])) or store.earliest()
        if checkpoint is None:
            notices = self._optimizer.peer.roster.notices
            if not any(notice.checkpoint for peer, notice in notices.items() if peer != self._node.name):
                self._halt(f"{trouble} at step {step}, and there is no checkpoint to go back to")
        elif not self._guard.may_return_to(checkpoint.step):
            self._halt(
                f"{trouble} at step {step}, after {MAX_ROLLBACKS} rollbacks to step {checkpoint.step}; the organiser "
                "can go further back with dalle-collab rollback, or start again at a lower learning rate"
            )
        else:
            self._roll_back(checkpoint, self._generation + 1, trouble, by_order=False)

    def _obey_rollback_order(self) -> None:
        order = self._node.gate.orders.rollback
        if not (order and order.serial > self._unheeded_order and self._optimizer.peer.is_synced):
            return
        if self._task.replica.head.generation > order.generation:
            return
        if checkpoint := self._checkpointer.store.at(order.step):
            self._roll_back(checkpoint, order.generation + 1, "the organiser asked for it", by_order=True)
        else:
            log.warning("Cannot roll back to step %d, since this peer has no checkpoint of it", order.step)
            self._unheeded_order = order.serial

    def _roll_back(self, checkpoint: Checkpoint, generation: int, reason: str, by_order: bool) -> None:
        log.warning("Rolling back to step %d as generation %d: %s", checkpoint.step, generation, reason)
        self._node.run(
            self._optimizer.peer.start_generation(lambda: self._checkpointer.restore(checkpoint, generation))
        )
        self._generation = generation
        self._guard.returned_to(checkpoint.generation, checkpoint.step, by_order)
        self._save()

    def _halt(self, reason: str) -> None:
        log.error("The run has halted: %s", reason)
        self._guard.remember(halted=reason)
