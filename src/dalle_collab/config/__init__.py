"""Settings: plain data, checked on the way in. Nothing here imports torch."""
