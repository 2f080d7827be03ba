"""Everything that leans on hivemind's private code. Each module says why it has to."""
