import sys

from gpu_arbiter.cli import main

sys.exit(main())
