"""`python -m dalle_collab.cli COMMAND ...`, by which one command starts another."""

import sys

from dalle_collab.cli.main import run_and_exit

run_and_exit(sys.argv[1], sys.argv[2:])
