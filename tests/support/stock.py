"""The baseline: stock hivemind as it was configured in 2021, with only its numpy fault mended."""

import json
import multiprocessing
import sys
import time

import dalle_collab.swarm  # noqa: F401 - without which hivemind does not import

# isort: split
import hivemind
import numpy as np
import torch
from hivemind.compression import Float16Compression, SizeAdaptiveCompression, Uniform8BitQuantization, quantization

from dalle_collab.optim import Lamb8bit


def extract(self, serialized):
    """hivemind's own takes `int()` of a one-element array, which numpy 2.4 refuses."""
    size = int(np.frombuffer(serialized.buffer, count=1, dtype=np.int64)[0])
    codebook = np.frombuffer(serialized.buffer, offset=8, count=size, dtype=self.codebook_dtype)
    indices = np.frombuffer(serialized.buffer, offset=8 + codebook.nbytes, dtype=self.indices_dtype)
    dtype = getattr(torch, serialized.dtype)
    return torch.from_numpy(codebook[indices]).reshape(tuple(serialized.size)).to(dtype)


def main(shapes, batch, seconds, run, host_maddrs, initial_peers, **_):
    torch.set_num_threads(1)
    multiprocessing.set_start_method("fork", force=True)  # its processes cannot be pickled
    quantization.Quantization.extract = extract
    dht = hivemind.DHT(initial_peers, host_maddrs=host_maddrs, nat_port_map=False, start=True)
    torch.manual_seed(0)
    parameters = [torch.nn.Parameter(torch.randn(shape)) for shape in shapes]
    for parameter in parameters:
        parameter.grad = torch.zeros_like(parameter)
    compression = SizeAdaptiveCompression(
        threshold=2**16 + 1, less=Float16Compression(), greater_equal=Uniform8BitQuantization()
    )
    optimizer = hivemind.Optimizer(
        dht=dht,
        run_id="baseline",
        params=parameters,
        optimizer=lambda groups: Lamb8bit(groups, threads=1),
        offload_optimizer=True,
        delay_grad_averaging=False,
        delay_optimizer_step=True,
        reuse_grad_buffers=True,
        batch_size_per_step=batch,
        target_batch_size=run["target_batch_size"],
        grad_compression=compression,
        state_averaging_compression=compression,
        matchmaking_time=run["matchmaking_time"],
        allreduce_timeout=60,
        averaging_timeout=180,
        verbose=True,
    )
    print("address", dht.get_visible_maddrs()[0], flush=True)
    step = samples = 0
    give_up = optimizer._load_local_gradients_into_optimizer

    def count_nothing():
        """After a failed round it steps with zeros, so none of the samples is applied."""
        nonlocal samples
        samples = 0
        give_up()

    optimizer._load_local_gradients_into_optimizer = count_nothing
    while True:
        time.sleep(seconds)
        if not optimizer.local_progress.samples_accumulated:
            for parameter in parameters:
                parameter.grad.uniform_(-1, 1)
        samples += batch
        optimizer.step()
        if optimizer.local_epoch != step:
            step = optimizer.local_epoch
            print(json.dumps({"step": step, "time": time.time(), "own_samples": samples}), flush=True)
            samples = 0


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
