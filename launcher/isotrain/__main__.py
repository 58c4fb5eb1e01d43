"""`python -m isotrain`."""

import sys

from isotrain.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
