"""Choosing the micro-batch by measuring."""

import time

import torch

from dalle_collab.trainer.worker import DeviceWorker, is_out_of_memory

_TIMING_NOISE = 0.8
_MICRO_BATCHES_A_STEP = 8


def measure_batch_size(worker: DeviceWorker, target_batch_size: int, longest_seconds: float) -> int:
    """Double the batch unless that is clearly slower. A round waits for the micro-batch under way, so it must also stay short."""
    best, best_speed, size = 1, 0.0, 1
    while size <= max(1, target_batch_size // _MICRO_BATCHES_A_STEP):
        try:
            _time_batch(worker, size)  # the first call at a size compiles and allocates
            seconds = _time_batch(worker, size)
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            break
        if size / seconds > _TIMING_NOISE * best_speed:
            best, best_speed = size, max(best_speed, size / seconds)
        if 2 * seconds > longest_seconds or size >= 8 * best:
            break
        size *= 2
    worker.discard()
    return best


def _time_batch(worker: DeviceWorker, size: int) -> float:
    shape, started = worker.model.settings, time.perf_counter()
    worker.add(torch.ones(size, shape.text_seq_length).long(), torch.ones(size, shape.grid_size**2).long())
    worker.sums[-1].item()  # waits for the device
    return time.perf_counter() - started
