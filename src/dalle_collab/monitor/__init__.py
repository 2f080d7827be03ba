"""The monitor: it turns the signed records into a history, a log, a web page and a wandb run. It needs no model."""
