import pytest

from dalle_collab.auxiliary.guard import BLOW_UP_STEPS, Guard, most_have_diverged
from dalle_collab.checkpoint import CheckpointStore
from dalle_collab.records import Author
from tests.monitor.records import head, status
from tests.support.instrumented import LOCAL_STEPS, TINY, InstrumentedSwarm
from tests.support.processes import state_of, steps_of, until

# Otherwise a trainer takes the spoilt weights over several turns, and meanwhile its loss may only rise.
IN_ONE_FRAGMENT = [*LOCAL_STEPS, "--fragments", 1]


def test_a_spike_passes_and_a_sustained_rise_does_not(tmp_path):
    guard = Guard(tmp_path / "guard.json")
    guard.saved(0, 10)
    assert not any(guard.observe(loss) for loss in [2.0] * BLOW_UP_STEPS + [9.0] * (BLOW_UP_STEPS - 1) + [2.1])
    guard.saved(0, 30)
    troubles = [guard.observe(loss) for loss in [2.0] + [9.0] * BLOW_UP_STEPS]
    assert troubles == [None] * BLOW_UP_STEPS + ["the loss rose from 2 to 9"]
    assert Guard(tmp_path / "guard.json").protected == [(0, 10)]


def test_it_takes_most_invites_that_train_on_this_state_to_say_that_it_has_diverged():
    def verdict(*trainers):
        authors = (
            Author(peer=str(n), role="trainer", name="", invite=invite) for n, (invite, _) in enumerate(trainers)
        )
        return most_have_diverged(dict(zip(authors, (one for _, one in trainers), strict=True)), head(5))

    well, ill = status(5), status(5, has_diverged=True)
    assert verdict(("a", ill), ("b", ill), ("c", well), ("d", status(5, activity="paused")))
    assert not verdict(("a", ill), ("a", ill), ("b", well))
    assert not verdict(("a", status(4, has_diverged=True)))
    assert not verdict()


def test_weights_that_keep_going_bad_are_rolled_back_three_times_and_then_the_run_halts(tmp_path, cache_dir):
    shared = [*TINY, "--cache_dir", cache_dir, "--target_batch_size", 8]
    with InstrumentedSwarm(tmp_path, shared, pace=0.05, ruin_at_step=13) as swarm:
        auxiliary = swarm.start_auxiliary("--save_checkpoint_step_interval", 3, "--keep_checkpoints", 1)
        trainer = swarm.start_trainer("trainer", "--per_device_train_batch_size", 4)
        until(lambda: trainer.process.poll() is not None, [auxiliary], 200)
    good = Guard(tmp_path / "checkpoints/guard.json").memory.last_good
    assert trainer.process.returncode == 2
    assert f"not finite at step 13, after 3 rollbacks to step {good[1]}" in trainer.output().splitlines()[-1]
    assert [step["step"] for step in steps_of(trainer)].count(12) == 4
    assert CheckpointStore(tmp_path / "checkpoints").at(good[1], good[0])
    restarts = [step for step in steps_of(trainer) if step["step"] == good[1] + 1]
    assert len({step["parent"] for step in restarts}) == 4


@pytest.mark.parametrize(
    ("rule", "factors", "trouble"),
    [
        ([], {"norm.weight": -50}, "the loss rose"),
        (IN_ONE_FRAGMENT, {"norm.weight": 1e30, "tokens.weight": 1e12}, "the trainers' gradients are not finite"),
    ],
)
def test_a_blow_up_restores_weights_and_optimizer_and_the_run_goes_on(tmp_path, cache_dir, rule, factors, trouble):
    shared = [*TINY, "--cache_dir", cache_dir, "--target_batch_size", 8, "--total_steps", 24, "--learning_rate", 0.005]
    with InstrumentedSwarm(tmp_path, shared + rule, pace=0.05, blow_up_at_step=13, blow_up_by=factors) as swarm:
        auxiliary = swarm.start_auxiliary("--save_checkpoint_step_interval", 3, "--keep_checkpoints", 99)
        trainer = swarm.start_trainer("trainer", "--per_device_train_batch_size", 4)
        until(lambda: trainer.process.poll() is not None, [auxiliary], 200)
    step = int(auxiliary.wait_for(rf"Rolling back to step (\d+) as generation 1: {trouble}")[1])
    store = CheckpointStore(tmp_path / "checkpoints")
    assert step < 13
    assert store.at(step, 1).files == store.at(step, 0).files
    assert (trainer.process.returncode, store.latest().generation) == (0, 1)
    assert state_of(trainer) == state_of(auxiliary, store.root)
