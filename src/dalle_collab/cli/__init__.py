"""The commands. Each parses and validates first, and imports the heavy parts only inside `run`."""
