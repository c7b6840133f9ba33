"""`python -m onerank` is the `onerank` command."""

import sys

from onerank.cli import main

if __name__ == "__main__":
    sys.exit(main())
