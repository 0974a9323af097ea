import sys

from hvdcpp._launcher.cli import main

sys.exit(main())
