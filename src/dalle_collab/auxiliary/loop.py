"""The auxiliary peer's loop. Averaging goes on in the background; this looks after what the steps leave behind."""

import logging
from contextlib import ExitStack

from dalle_collab.archive import Archive
from dalle_collab.auxiliary.guard import MAX_ROLLBACKS, Guard
from dalle_collab.checkpoint import Checkpoint
from dalle_collab.chronicle import Chronicle
from dalle_collab.config.auxiliary import AuxiliarySettings
from dalle_collab.config.run import RunSettings
from dalle_collab.records import Notice
from dalle_collab.swarm.addresses import is_loopback
from dalle_collab.swarm.outcome import Outcome
from dalle_collab.task import TrainingTask

log = logging.getLogger(__name__)


def serve(run: RunSettings, settings: AuxiliarySettings) -> None:
    with TrainingTask(run, settings, "auxiliary") as task:
        Auxiliary(task, settings).run()


class Auxiliary:
    def __init__(self, task: TrainingTask, settings: AuxiliarySettings) -> None:
        self._task, self._settings, self._node = task, settings, task.membership.node
        self._chronicle = Chronicle(task)
        root = settings.local_path or settings.output_dir / "checkpoints"
        self._archive = Archive(task, root, settings.save_checkpoint_step_interval, self._chronicle.hooks)
        self._guard = Guard(root / "guard.json")
        if resumed := self._archive.resume():
            self._guard.saved(resumed.generation, resumed.step)
        self._optimizer = task.swarm_optimizer(None, reduces=settings.assist_in_averaging)
        if task.run.evaluator is None:
            self._archive.evaluate_in_background("cpu", self._optimizer.publish)

    def run(self) -> None:
        with ExitStack() as stack:
            stack.enter_context(self._chronicle)
            stack.callback(self._save)
            stack.enter_context(self._optimizer)
            self._post_notice()
            self._say_how_to_join()
            while True:
                for outcome in self._optimizer.step():
                    self._chronicle.record(outcome)
                    self._watch(outcome)
                if self._archive.is_due():
                    self._save()
                self._obey_rollback_order()
                self._post_notice()

    def _say_how_to_join(self) -> None:
        if self._node.gate.organiser:
            log.info("Serving the run. Let volunteers in with: dalle-collab invite RUN_DIR --name NAME")
            return
        addresses = [address for address in self._node.addresses if not is_loopback(address)] or self._node.addresses
        flags = " ".join(addresses) + ("" if self._settings.authorize else " --authorize False")
        print(f"To join, run dalle-train with this run's settings and --initial_peers {flags}", flush=True)

    def _save(self) -> None:
        if self._settings.store_checkpoints and self._optimizer.peer.is_synced:
            self._archive.protected = self._guard.protected
            if checkpoint := self._archive.save():
                self._guard.saved(checkpoint.generation, checkpoint.step)

    def _post_notice(self) -> None:
        self._optimizer.publish(
            Notice(
                settings=self._task.run,
                fingerprint=self._task.fingerprint,
                offences=tuple(self._optimizer.peer.conduct.offences()[-256:]),
                halted=self._guard.memory.halted,
                orders=self._node.gate.signed_orders,
            )
        )

    def _watch(self, outcome: Outcome) -> None:
        if outcome.head.generation != self._task.replica.head.generation or self._guard.memory.halted:
            return
        trouble = self._guard.observe(outcome.loss) if outcome.is_finite else "the weights are not finite"
        if trouble is None:
            return
        store, good = self._archive.store, self._guard.memory.last_good
        checkpoint = (good and store.at(good[1], good[0])) or next(reversed(list(store)), None)
        if checkpoint is None:
            self._halt(f"{trouble} at step {outcome.head.step}, and there is no checkpoint to go back to")
        elif not self._guard.may_return_to(checkpoint.step):
            self._halt(
                f"{trouble} at step {outcome.head.step}, after {MAX_ROLLBACKS} rollbacks to step {checkpoint.step}; "
                "the organiser can go further back with dalle-collab rollback, or start again at a lower learning rate"
            )
        else:
            self._roll_back(checkpoint, trouble, by_order=False)

    def _obey_rollback_order(self) -> None:
        serial, step = self._node.gate.orders.rollback or (0, 0)
        if serial > self._guard.memory.obeyed_order and self._optimizer.peer.is_synced:
            if checkpoint := self._archive.store.at(step):
                self._roll_back(checkpoint, "the organiser asked for it", by_order=True)
            else:
                log.warning("Cannot roll back to step %d, since this peer has no checkpoint of it", step)
            self._guard.remember(obeyed_order=serial)

    def _roll_back(self, checkpoint: Checkpoint, reason: str, by_order: bool) -> None:
        generation = self._task.replica.head.generation + 1
        log.warning("Rolling back to step %d as generation %d: %s", checkpoint.step, generation, reason)
        self._node.run(self._optimizer.peer.start_generation(lambda: self._archive.restore(checkpoint, generation)))
        self._guard.returned_to(checkpoint.generation, checkpoint.step, by_order)
        self._save()

    def _halt(self, reason: str) -> None:
        log.error("The run has halted: %s", reason)
        self._guard.remember(halted=reason)
