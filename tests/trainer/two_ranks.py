"""Run as each of two ranks. Rank 0 plays every scenario with a crew, and saves what came of them."""

import os
import signal
import sys
from datetime import timedelta
from pathlib import Path

import torch

from dalle_collab.config.trainer import TrainerSettings
from dalle_collab.errors import UserError
from dalle_collab.liveness import Setback
from dalle_collab.trainer import group as group_module
from dalle_collab.trainer.crew import Crew, command, follow
from dalle_collab.trainer.group import Group, Place
from tests.trainer import tiny


def crew_of(group, precision="fp32", kept_layers=None):
    settings = TrainerSettings(precision=precision, kept_layers=kept_layers)
    crew = Crew(tiny.model(precision, kept_layers, seed=1), group, settings)
    crew.settle(3)
    crew.load(tiny.model().state_dict())
    return crew


def gradient(group, kept_layers):
    crew = crew_of(group, kept_layers=kept_layers)
    crew.compute(*tiny.samples(6, seed=1))
    crew.discard()
    text, image = tiny.samples(12)
    crew.compute(text[:11], image[:11])
    crew.compute(text[11:], image[11:])  # rank 1's share is empty
    return crew.pending_samples, *tiny.drained(crew)


def overflow(group):
    crew = crew_of(group, "fp16")
    scaling = {"loss_scale": torch.tensor(2.0**24), "good_batches": torch.tensor(0.0)}
    crew.restore({f"1/{name}": value for name, value in scaling.items()})
    crew.compute(*tiny.samples(6))
    return *tiny.drained(crew), crew.state()


def resume(group, ranks_before):
    crew, saved = crew_of(group, "fp16"), {}
    for rank in range(ranks_before):
        state = {"loss_scale": torch.tensor(2.0 ** (rank + 3)), "good_batches": torch.tensor(7.0)}
        state["random"] = torch.Generator().manual_seed(rank).get_state()
        saved |= {f"{rank}/{name}".removeprefix("0/"): value for name, value in state.items()}
    crew.restore(saved)
    tiny.drained(crew)
    return saved, crew.state()


def trouble(group, name):
    crew = crew_of(group)
    try:
        command(group, name)
        tiny.drained(crew)
    except (UserError, Setback) as error:
        return type(error).__name__, str(error)


def refuse():
    raise UserError("too little memory")


SCENARIOS = {
    "reversible": lambda group: gradient(group, kept_layers=0),
    "all kept": lambda group: gradient(group, kept_layers=3),
    "overflow": overflow,
    "one rank before": lambda group: resume(group, 1),
    "three ranks before": lambda group: resume(group, 3),
    "refusal": lambda group: trouble(group, "refuse"),
    "freeze": lambda group: trouble(group, "freeze"),
}

if __name__ == "__main__":
    torch.set_num_threads(1)
    rank, folder, results = int(sys.argv[1]), Path(sys.argv[2]), {}
    for name, scenario in SCENARIOS.items():
        if name == "freeze":
            group_module.SILENCE = timedelta(seconds=5)
        group = Group(Place(rank, 2, 0, f"file://{folder}/ranks"))
        if rank:
            follow(group, refuse=refuse, freeze=lambda: os.kill(os.getpid(), signal.SIGSTOP))
        else:
            with group:
                results[name] = scenario(group)
            torch.save(results, folder / "results.pt")
    os._exit(0)  # as the commands do: threads are still inside torch
