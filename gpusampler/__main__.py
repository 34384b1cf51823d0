"""`python -m gpusampler`."""

import sys

from gpusampler.cli import main

if __name__ == "__main__":
    sys.exit(main())
