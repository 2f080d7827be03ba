"""The volunteer's peer."""
