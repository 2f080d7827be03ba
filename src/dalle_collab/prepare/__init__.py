"""From captioned pictures to a dataset that trainers can read."""

from dalle_collab.prepare.demo import demo_dataset, demo_prompts

__all__ = ["demo_dataset", "demo_prompts"]
