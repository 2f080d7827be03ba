"""The real commands in real processes, with a line of JSON for each step, and with faults on request."""

import json
import multiprocessing
import os
import subprocess
import sys
import threading
import time
from pathlib import Path
from types import SimpleNamespace

from dalle_collab.launch.local import LocalPeer, LocalSwarm
from tests.support.presets import GRADIENTS

TINY = [
    "--config",
    GRADIENTS,
    "--depth",
    1,
    "--dim",
    32,
    "--heads",
    2,
    "--dim_head",
    16,
    "--evaluation_interval",
    "none",
]
LOCAL_STEPS = ["--optim", "muon", "--local_batch_size", 8, "--fragments", 4, "--wire_bits", 2, "--learning_rate", 0.02]
RULES = {"local_steps": LOCAL_STEPS, "gradients": []}
_PRELOADED = [
    "dalle_collab.trainer.loop",
    "dalle_collab.auxiliary.loop",
    "dalle_collab.swarm.optimizer",
    "sympy",
]


def instrument(
    fault=None,
    pace=0.0,
    ballast=1,
    dump=None,
    failed_round_period=None,
    ruin_at_step=None,
    blow_up_at_step=None,
    blow_up_by=None,
):
    """`pace` is the least time that a micro-batch takes, as on a GPU of the peer's own. `ballast` pads what is
    averaged to that many times its bytes. `dump` is a folder for the gradients that the peer hands over and applies."""
    import torch

    from dalle_collab.replica.state import Replica
    from dalle_collab.swarm.averaging import quantizer, wire
    from dalle_collab.swarm.averaging.outbox import Outbox
    from dalle_collab.swarm.averaging.reporter import Reporter
    from dalle_collab.swarm.averaging.round import Round
    from dalle_collab.swarm.net.channel import Declined
    from dalle_collab.swarm.peer import Peer
    from dalle_collab.trainer.worker import DeviceWorker
    from tests.support import faults

    totals, joined = {"computed": 0, "parts": 0}, []

    def around(owner, name):
        def install(wrapper):
            original = getattr(owner, name)
            setattr(owner, name, lambda self, *arguments: wrapper(original, self, *arguments))

        return install

    if ballast > 1:
        size, encode, decode = quantizer.encoded_size, quantizer.encode, quantizer.decode
        wire.quantizer = SimpleNamespace(
            encoded_size=lambda length, bits: ballast * size(length, bits),
            encode=lambda values, bits, seed, out: encode(values, bits, seed, out[: size(len(values), bits)]),
            decode=lambda data, bits, seed, out: decode(data[: size(len(out), bits)], bits, seed, out),
        )

    @around(DeviceWorker, "backward")
    def _(backward, self, batch):
        done = time.monotonic() + pace * len(batch) / self.batch_size
        loss = backward(self, batch)
        totals["computed"] += len(batch)
        time.sleep(max(0.0, done - time.monotonic()))
        return loss

    @around(Reporter, "report")
    def _(report, self, tally, work):
        (peer,) = joined
        head, pending = peer.replica.head, peer.outbox.pending_samples if peer.outbox else 0
        facts = {"step": head.step, "digest": head.digest, "parent": tally.parent, "time": time.time()}
        facts |= {"samples": tally.samples, "trainers": len(tally.counted), "spans": tally.spans, "bits": tally.bits}
        facts |= {"own_samples": work.samples if work else 0, "finished_samples": totals["computed"] - pending}
        os.write(1, f"{json.dumps(facts)}\n".encode())  # one write, so that no log line lands inside it
        if dump:
            name = f"applied-{tally.round.hex()}-{peer.node.name}"
            torch.save((tally.counted, peer.replica.vectors.update), Path(dump, name))
        report(self, tally, work)

    @around(Peer, "join")
    def _(join, self):
        joined.append(self)
        if fault:
            faults.spoil(self.outbox, fault)
        return join(self)

    @around(Outbox, "encode")
    def _(encode, self, work, base, wire, round_id, seed):
        parcel = encode(self, work, base, wire, round_id, seed)
        if dump:
            name = seed.removeprefix(round_id).decode()
            torch.save((parcel.work.samples, self._replica.vectors.update), Path(dump, f"sent-{round_id.hex()}-{name}"))
        return parcel

    @around(Round, "_reduce")
    async def _(reduce, self, index):
        totals["parts"] += 1
        if failed_round_period and totals["parts"] % failed_round_period == 0:
            raise Declined("an injected fault")
        return await reduce(self, index)

    @around(Replica, "seal")
    def _(seal, self, progress, *changed):
        if progress.step == ruin_at_step:
            next(iter(self.weights.values())).fill_(torch.inf)
        if progress.step == blow_up_at_step and not progress.generation:
            for name, factor in blow_up_by.items():
                self.weights[name].mul_(factor)
        seal(self, progress, *(() if ruin_at_step or blow_up_at_step else changed))


def run(options, name, *arguments):
    from dalle_collab.cli.main import run_and_exit

    options = json.loads(options)
    if environment := options.pop("environment", None):
        assert "huggingface_hub.constants" not in sys.modules, "it has read the environment already"
        os.environ |= environment
    instrument(**options)
    run_and_exit(name, arguments)


class InstrumentedSwarm(LocalSwarm):
    """With `forked`, peers are forked from a process that has torch loaded, which saves seconds for each."""

    def __init__(self, folder, shared, forked=True, **options):
        super().__init__(folder, shared)
        self._forked, self.options, self.prefix = forked, options, []

    def start_trainer(self, name, *flags, **options):
        common, self.options = self.options, self.options | options
        try:
            return super().start_trainer(name, *flags)
        finally:
            self.options = common

    def start(self, name, program, *flags):
        arguments = [json.dumps(self.options), program[-1]]
        if not self._forked:
            return super().start(name, [*self.prefix, sys.executable, "-m", __spec__.name, *arguments], *flags)
        folder = self.folder / "peers" / name
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "log.txt").write_bytes(b"")
        arguments += map(str, ["--output_dir", folder, "--name", name, *flags])
        self.peers.append(LocalPeer(name, _Forked(folder / "log.txt", arguments), folder, folder / "log.txt"))
        return self.peers[-1]


class _Forked:
    """As much of Popen as a LocalSwarm uses."""

    def __init__(self, log, arguments):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(_PRELOADED)
        self._process = context.Process(target=_run_forked, args=(log, arguments), daemon=True)
        self._process.start()
        self.pid, self.terminate, self.kill = self._process.pid, self._process.terminate, self._process.kill

    @property
    def returncode(self):
        return self._process.exitcode

    def poll(self):
        return self._process.exitcode

    def send_signal(self, number):
        if self.poll() is None:
            os.kill(self.pid, number)

    def wait(self, timeout=None):
        self._process.join(timeout)
        if self.poll() is None:
            raise subprocess.TimeoutExpired("a forked peer", timeout)
        return self.poll()


def _run_forked(log, arguments):
    os.setsid()
    # Its real parent is the fork server, which lives for as long as any of its children does.
    threading.Thread(target=lambda: (multiprocessing.parent_process().join(), os._exit(1)), daemon=True).start()
    with log.open("ab") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    run(*arguments)


if __name__ == "__main__":
    run(*sys.argv[1:])
