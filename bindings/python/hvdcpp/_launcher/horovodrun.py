"""`hvdrun --as-horovod` under Horovod's name. `_as_horovod/bin/horovodrun` runs this file."""

import sys

from hvdcpp._launcher.cli import main

if __name__ == "__main__":
    sys.exit(main(["--as-horovod", *sys.argv[1:]], is_horovodrun=True))
