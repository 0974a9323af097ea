import sys

from hvdcpp._bench.cli import main

sys.exit(main())
