"""`python -m ortlite` is the `ortlite` command."""

import sys

from ortlite.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
