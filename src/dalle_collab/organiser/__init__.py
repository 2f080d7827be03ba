"""What the holder of a run's key does: found it, invite people, and give orders."""
