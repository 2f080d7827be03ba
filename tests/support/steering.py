"""One run of real processes, taken through all that an organiser can do to it, with the same two invites."""

import json
import time

import numpy as np

from dalle_collab.checkpoint import Checkpoint
from dalle_collab.data.shards import to_table
from dalle_collab.launch.children import command_line
from dalle_collab.organiser.authority import Authority
from dalle_collab.organiser.order_client import OrderClient
from dalle_collab.organiser.status import status_of
from dalle_collab.swarm.net.addresses import is_free
from dalle_collab.trust.amendments import POSITIONS_AN_EDITION
from tests.data.datasets import extend_dataset, numbered_dataset
from tests.support.hub import USER
from tests.support.instrumented import InstrumentedSwarm
from tests.support.processes import state_of, steps_of
from tests.support.runs import collab, found, until

NAME = f"{USER}/model"


class SteeredRun(InstrumentedSwarm):
    def __init__(self, folder, hub, *settings):
        super().__init__(folder, [], pace=0.1, environment=hub.environment(folder / "hub-home"))
        self.hub, self.root, self.data = hub, folder / "run", numbered_dataset(folder / "data", (40, 40))
        self.authority: Authority = found(self.root, folder / "cache", "--data", self.data, *settings)
        self.invites = {name: self.authority.invite(name, days=days) for name, days in (("ada", 2), ("bo", 30))}

    def order(self, verb, *flags):
        collab(verb, self.root, *flags)

    def status(self):
        return status_of(self.authority, *OrderClient(self.authority, ()).ask())

    def serve(self, *flags):
        self.auxiliary = self._start(
            "auxiliary", "dalle-aux", "--run", self.root, "--output_dir", self.root, "--repo_url", NAME, *flags
        )

    def volunteer(self, name, *flags):
        return self._start(
            name, "dalle-train", "--join", self.invites[name].encode(), "--per_device_train_batch_size", 4, *flags
        )

    def until(self, condition, *healthy):
        return until(lambda: [peer.check() for peer in healthy] and condition())

    def until_counted(self, *trainers):
        first = len(steps_of(trainers[0]))
        self.until(lambda: any(step["trainers"] == len(trainers) for step in steps_of(trainers[0])[first:]), *trainers)

    def ends_alike(self, *trainers):
        """The last step, which the trainers, the auxiliary peer and the Hub must all hold, bit for bit."""
        assert [trainer.process.wait(120) for trainer in trainers] == [0] * len(trainers)
        last = Checkpoint.open(self.root)
        assert {state_of(self.auxiliary, self.root)} == set(map(state_of, trainers))
        self.auxiliary.wait_for(f"Uploaded step {last.step} ")
        assert json.loads(self.hub.repos["model", NAME].files["checkpoint.json"])["files"] == last.files
        return last

    def _start(self, name, command, *flags):
        quiet = "--threads", 1, "--evaluation_interval", "none", "--cache_dir", self.folder / "caches" / name
        return self.start(name, command_line(command), *quiet, *flags)


def steer(run, length, outage_seconds):
    """`length` is the flag that the run is counted by. Returns some facts; everything else is asserted."""
    ada = run.volunteer("ada")
    ada.wait_for("Waiting, and will go on by itself: no peer answers")
    run.serve()
    bo = run.volunteer("bo")
    run.until_counted(ada, bo)
    ada.wait_for("This peer's invite expires on")
    run.auxiliary.wait_for("The invite of ada expires on")
    assert "expires" not in bo.output()

    run.order("amend", "--learning_rate", 0.004, "--target_batch_size", 16, "--wire_bits", 8)
    amended_at = int(run.auxiliary.wait_for(r"Revision 1 is in force from step (\d+)")[1])
    run.until_counted(ada, bo)
    for trainer in (ada, bo):  # one that fell far behind has downloaded its way past that step
        skipped = amended_at not in [step["step"] for step in steps_of(trainer)]
        assert skipped or f"Revision 1 is in force from step {amended_at}:" in trainer.output()

    index = extend_dataset(run.data, [to_table([["something new"]] * 40, np.full((40, 4), 200))])
    run.order("amend", "--data", run.data, "--cache_dir", run.folder / "cache")
    added = index.splits["train"][-1].sha256
    run.until(lambda: all((run.folder / "caches" / name / "shards" / added).exists() for name in run.invites), ada, bo)
    run.until(lambda: any(span[0] >= POSITIONS_AN_EDITION for span in steps_of(ada)[-1]["spans"]), ada, bo)

    run.order("pause")
    until(lambda: [peer["activity"] for peer in run.status()["peers"]] == ["paused"] * 3)
    status = run.status()
    assert (status["state"], status["revision"], status["lacks_added_data"]) == ("paused", 2, False)
    assert [(one["needs_renewal"], bool(one["last_seen"])) for one in status["invites"]] == [
        (True, True),
        (False, True),
    ]
    run.order("resume")

    port = next(port for port in range(19_000, 19_700) if is_free("127.0.0.1", port))
    run.order("amend", "--announce_maddrs", f"127.0.0.1:{port}")
    for trainer in (ada, bo):
        trainer.wait_for("Revision 3 is in force")
    for peer in (run.auxiliary, bo):
        peer.process.kill()
        peer.process.wait()
    back_at, left_at = time.monotonic() + outage_seconds, steps_of(ada)[-1]["step"]
    bo = run.volunteer("bo")
    run.until_counted(ada, bo)
    time.sleep(max(0, back_at - time.monotonic()))
    steps_in_the_outage = steps_of(ada)[-1]["step"] - left_at
    run.serve()
    run.auxiliary.wait_for(f"Serving the run at /ip4/127.0.0.1/tcp/{port}/")
    run.until(lambda: len(steps_of(run.auxiliary)) > 2 and run.status()["expected_finish"], ada, bo, run.auxiliary)

    run.order("finish")
    finished = run.ends_alike(ada, bo)
    more = finished.step + 4 if length == "--total_steps" else finished.samples + 64
    run.order("amend", length, more)
    extended = run.ends_alike(run.volunteer("ada"), run.volunteer("bo"))
    assert extended.step > finished.step
    assert finished.extra["digest"] in extended.extra["progress"]["ancestors"]
    status = run.status()
    assert (status["state"], status["last_upload"]["step"]) == ("finished", extended.step)
    return {
        "amended_at_step": amended_at,
        "steps_in_the_outage": steps_in_the_outage,
        "finished_at_step": finished.step,
        "extended_to_step": extended.step,
    }
