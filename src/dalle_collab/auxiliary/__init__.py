"""The organiser's peer: it lets others in, helps to average, and keeps the checkpoints."""
