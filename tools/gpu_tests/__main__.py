import sys

from gpu_tests.cli import main

sys.exit(main())
