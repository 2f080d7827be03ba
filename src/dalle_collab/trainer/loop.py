"""The training loop. Launchers only start it."""

import logging
import time
from contextlib import ExitStack
from typing import TYPE_CHECKING

import torch

from dalle_collab import spans
from dalle_collab.archive import Archive
from dalle_collab.chronicle import Chronicle
from dalle_collab.config.run import RunSettings
from dalle_collab.config.trainer import TrainerSettings
from dalle_collab.errors import UserError
from dalle_collab.swarm.handover import Training
from dalle_collab.swarm.lone import LoneOptimizer
from dalle_collab.task import TrainingTask
from dalle_collab.trainer.tuning import measure_batch_size
from dalle_collab.trainer.worker import DeviceWorker

if TYPE_CHECKING:
    from dalle_collab.swarm.overrides.optimizer import SwarmOptimizer

log = logging.getLogger(__name__)

PAUSE_FILE = "pause"


def train(run: RunSettings, settings: TrainerSettings) -> None:
    with TrainingTask(run, settings, "trainer") as task:
        Trainer(task, settings).run()


class Trainer:
    def __init__(self, task: TrainingTask, settings: TrainerSettings) -> None:
        self._task, self._settings = task, settings
        self._deadline = time.monotonic() + 60 * (settings.time_limit or float("inf"))
        self._chronicle = Chronicle(task)
        # A volunteer's folder outlives a run, so each run's backups are kept apart.
        folder = "checkpoints" if task.is_alone else f"backups/{task.fingerprint}"
        self._archive = Archive(task, settings.output_dir / folder, settings.backup_every_steps, self._chronicle.hooks)
        self._worker = self._resumed_worker()
        self._optimizer = self._make_optimizer()
        self._is_paused = False

    def run(self) -> None:
        worker, optimizer = self._worker, self._optimizer
        with ExitStack() as stack:
            stack.enter_context(self._chronicle)
            stack.callback(self._back_up)
            stack.enter_context(optimizer)
            out_of_time = False
            while not (optimizer.is_finished or out_of_time):
                if optimizer.wants_samples:
                    positions = optimizer.claim(worker.samples_wanted * self._settings.gradient_accumulation_steps)
                    with self._task.speed.timing(spans.count(positions)):
                        worker.compute(positions, self._task.claims.upcoming)
                stepped = self._step()
                out_of_time = time.monotonic() > self._deadline and (stepped or not optimizer.wants_samples)
                self._follow_pause_file()
            self._step()  # the last step may have ended just after the loop looked
            optimizer.linger()
        if self._archive.evaluator:
            self._archive.evaluator.wait()
        if optimizer.halted:
            raise UserError(f"the run has halted: {optimizer.halted}")

    def _step(self) -> bool:
        outcomes = self._optimizer.step()
        for outcome in outcomes:
            self._chronicle.record(outcome, self._task.speed.rate)
        if outcomes and self._archive.is_due():
            self._back_up()
        return bool(outcomes)

    def _resumed_worker(self) -> DeviceWorker:
        task, settings, backup = self._task, self._settings, self._archive.resume()
        model = task.model.configure(settings.device, settings.precision, settings.kept_layers)
        worker = DeviceWorker(model, task.replica.layout, task.reader(settings.dataloader_num_workers), batch_size=1)
        remembered = backup.extra if backup and backup.has("trainer") else {}
        worker.batch_size = (
            settings.per_device_train_batch_size
            or (remembered.get("device") == _device_name(model.device) and remembered["batch_size"])
            or measure_batch_size(worker, task.run.averaging.target_batch_size, task.run.averaging.matchmaking_time / 4)
        )
        if backup and remembered:
            worker.restore(backup.tensors("trainer"))
            self._chronicle.own_total = remembered["own_total"]
        log.info(
            "Training on %s in %s, %d samples at a time, keeping the activations of %d layers of %d",
            *(_device_name(model.device), model.precision, worker.batch_size),
            *(model.layers_kept(worker.batch_size), task.run.model.depth),
        )
        return worker

    def _make_optimizer(self) -> "LoneOptimizer | SwarmOptimizer":
        task, device = self._task, self._worker.model.device
        training = Training(self._worker, task.claims, task.speed, _device_name(device))
        if task.is_alone:
            self._archive.evaluate_in_background(str(device), publish=lambda _: None)
            return LoneOptimizer(task.run, task.replica, training)
        optimizer = task.swarm_optimizer(training)
        if task.run.evaluator == task.membership.node.gate.own_author().name:
            self._archive.evaluate_in_background(str(device), optimizer.publish)
        if task.membership.node.reachable:
            log.info("Others can reach this peer at %s", " ".join(task.membership.node.addresses))
        else:
            log.info("This peer takes no incoming connections, so it works in client mode")
        return optimizer

    def _back_up(self) -> None:
        worker = self._worker
        self._archive.save(
            {"trainer": worker.state()},
            device=_device_name(worker.model.device),
            batch_size=worker.batch_size,
            own_total=self._chronicle.own_total,
        )

    def _follow_pause_file(self) -> None:
        file = self._settings.output_dir / PAUSE_FILE
        if file.exists() != self._is_paused:
            self._is_paused = not self._is_paused
            self._optimizer.pause(self._is_paused)
            log.info("%s", f"Paused until {file} is removed" if self._is_paused else "Going on")


def _device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
