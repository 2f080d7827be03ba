"""The trainer's ranks as Ray Train workers. The cluster's nodes need this package, and share `output_dir`."""

import logging
import math
import os
import sys
import threading
import time
from concurrent.futures import Future, wait
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from dalle_collab import liveness
from dalle_collab.config.run import RunSettings
from dalle_collab.config.trainer import TrainerSettings
from dalle_collab.errors import UserError

if TYPE_CHECKING:
    from dalle_collab.checkpoint import Checkpoint
    from dalle_collab.swarm.outcome import Outcome
    from dalle_collab.trainer.group import Group

try:
    import ray
    import ray.train
    from ray.train.torch import TorchConfig, TorchTrainer, get_device
except ImportError as error:
    raise UserError('--ray_address needs the ray extra: pip install ".[ray]"') from error

MAX_RECOVERIES = 3
"""After that many, the supervisor starts afresh, with back-off."""
REPORT_SECONDS = 10.0
"""Ray takes one report every few seconds, and holds up a worker that makes more."""

_SECONDS_TO_BACK_UP = 2.0
_HUB_VARIABLES = ("HF_TOKEN", "HF_ENDPOINT", "HF_HUB_OFFLINE")
_S3_VARIABLES = (
    *("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN"),
    *("AWS_PROFILE", "AWS_DEFAULT_REGION", "AWS_ENDPOINT_URL"),
)


def train_on_ray(run: RunSettings, settings: TrainerSettings) -> None:
    settings = settings.model_copy(update={"output_dir": settings.output_dir.absolute()})
    _stop_file(settings).unlink(missing_ok=True)
    try:
        _connect(settings)
        complaint = _fit(_trainer(run, settings), _stop_file(settings)).return_value
    except ray.train.TrainingFailedError as error:
        raise liveness.Setback(f"Ray gave up on the workers: {str(error).strip().splitlines()[-1]}") from error
    finally:
        ray.shutdown()
    if complaint:
        raise UserError(complaint)


def forwarded_variables(run: RunSettings) -> dict[str, str]:
    names = ["DALLE_LOG_LEVEL", *_HUB_VARIABLES, *(_S3_VARIABLES if str(run.inputs.data).startswith("s3:") else ())]
    return {name: os.environ[name] for name in names if name in os.environ}


def _connect(settings: TrainerSettings) -> None:
    ray._raylet.setproctitle("dalle-train")  # Ray records its driver's command line, which may hold an invite
    is_local = settings.ray_address == "local"
    if is_local:  # a cluster runs whatever code it is sent, so this one stays on loopback
        os.environ[ray._private.ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR] = "0"
        ray._private.ray_constants.ENABLE_RAY_CLUSTER = False
        os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    try:
        ray.init(settings.ray_address, include_dashboard=False if is_local else None, logging_level=logging.WARNING)
    except (ConnectionError, ValueError) as error:
        raise UserError(f"cannot join the Ray cluster at {settings.ray_address}: {error}") from error


def _scaling(settings: TrainerSettings) -> ray.train.ScalingConfig:
    cluster = ray.cluster_resources()
    uses_gpus = settings.device != "cpu" and (settings.device != "auto" or "GPU" in cluster)
    each = {"CPU": float(settings.threads or 1)} | ({"GPU": 1.0} if uses_gpus else {})
    for name, amount in (item.split("=") for item in settings.resources_per_worker):
        each[name.upper() if name.upper() in ("CPU", "GPU") else name] = float(amount)
    workers = settings.num_workers or max(1, int(cluster.get("GPU", 0)) if uses_gpus else 1)
    for name, amount in each.items():
        if settings.ray_address == "local" and workers * amount > cluster.get(name, 0):  # a real one may yet grow
            raise UserError(
                f"{workers} workers need {workers * amount:g} {name}, and this machine has {cluster.get(name, 0):g}; "
                "lower --num_workers or --resources_per_worker"
            )
    return ray.train.ScalingConfig(num_workers=workers, use_gpu=each.get("GPU", 0) > 0, resources_per_worker=each)


def _trainer(run: RunSettings, settings: TrainerSettings) -> TorchTrainer:
    scaling = _scaling(settings)
    threads = settings.threads or math.ceil(scaling.resources_per_worker["CPU"]) or 1
    settings = settings.model_copy(update={"threads": threads, "device": "cuda" if scaling.use_gpu else "cpu"})
    deadline = time.time() + 60 * (settings.time_limit or math.inf) - (time.monotonic() - liveness.started_at())
    # Ray logs a train_loop_config and a runtime_env, so secrets travel inside the function.
    work = partial(_work, run, settings, forwarded_variables(run), Path.cwd(), deadline)
    return TorchTrainer(
        lambda: work(),
        torch_config=TorchConfig(backend="gloo"),
        scaling_config=scaling,
        run_config=ray.train.RunConfig(
            name="ray",
            storage_path=str(settings.output_dir),
            failure_config=ray.train.FailureConfig(max_failures=MAX_RECOVERIES),
            checkpoint_config=ray.train.CheckpointConfig(num_to_keep=1),
        ),
    )


def _fit(trainer: TorchTrainer, stop_file: Path) -> ray.train.Result:
    """On the main thread, `fit` would take over Ctrl-C, and end the workers with no backup."""
    result: Future[ray.train.Result] = Future()

    def fit() -> None:
        try:
            result.set_result(trainer.fit())
        except Exception as error:
            result.set_exception(error)

    threading.Thread(target=fit, name="ray-train", daemon=True).start()
    try:
        while not wait([result], 1).done:
            liveness.beat()
    except KeyboardInterrupt:
        stop_file.touch()
        deadline = time.monotonic() + _SECONDS_TO_BACK_UP
        while stop_file.exists() and time.monotonic() < deadline:
            time.sleep(0.05)
        raise
    return result.result()


def _stop_file(settings: TrainerSettings) -> Path:
    """The driver makes it to stop the workers, and rank 0 removes it once it has backed up."""
    settings.output_dir.mkdir(parents=True, exist_ok=True)
    return settings.output_dir / "ray.stop"


# What follows runs on the workers.


def _work(run: RunSettings, settings: TrainerSettings, variables: dict[str, str], cwd: Path, deadline: float) -> str:
    """Returns what the user must put right, if anything. Ray would answer an exception by trying again."""
    context = ray.train.get_context()
    rank, size = context.get_world_rank(), context.get_world_size()
    if rank == 0:
        os.environ.update(variables)  # before the Hub's client is imported
    from dalle_collab.trainer.crew import follow
    from dalle_collab.trainer.group import Group, Place

    group = Group(Place(rank, size, get_device().index or 0)) if size > 1 else None
    if group and rank:
        follow(group, report=ray.train.report)
        return ""
    with suppress(OSError):
        os.chdir(cwd)  # where relative paths were meant from
    _log_to_driver()
    if settings.time_limit:
        settings = settings.model_copy(update={"time_limit": max(1.0, deadline - time.time()) / 60})
    return _lead(run, settings, group)


def _lead(run: RunSettings, settings: TrainerSettings, group: "Group | None") -> str:
    from dalle_collab.trainer.loop import train

    try:
        train(run, settings, group, _Reporter(group, _stop_file(settings)))
    except (UserError, OSError) as error:
        return str(error)
    finally:
        _stop_file(settings).unlink(missing_ok=True)
    return ""


class _Reporter:
    """Reports metrics and backups to Ray, and ends the loop when the driver asks."""

    def __init__(self, group: "Group | None", stop_file: Path) -> None:
        self._group, self._stop_file, self._due = group, stop_file, 0.0

    def __call__(self, outcomes: "list[Outcome]", backup: "Checkpoint | None") -> None:
        from dalle_collab.trainer.crew import command

        if self._stop_file.exists():
            raise UserError("the driver has stopped")
        if not (backup or (outcomes and time.monotonic() >= self._due)):
            return
        self._due, last = time.monotonic() + REPORT_SECONDS, outcomes[-1]
        metrics = {"step": last.head.step, "loss": last.loss, "samples": last.samples, "peers": last.trainers}
        report = partial(ray.train.report, metrics, backup and ray.train.Checkpoint.from_directory(backup.folder))
        if self._group:  # every worker must report, and each waits for the others
            command(self._group, "report", metrics)
            self._group.call(report)
        else:
            report()


def _log_to_driver() -> None:
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%H:%M:%S"))
    logger = logging.getLogger("dalle_collab")
    logger.handlers, logger.propagate = [handler], False
    logger.setLevel(os.environ.get("DALLE_LOG_LEVEL", "INFO"))
