"""`python -m hvdcpp --cmake-dir`: where a C++ build finds the library that came with this package."""

from __future__ import annotations

import argparse
from pathlib import Path

from hvdcpp import __version__


def _main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m hvdcpp", description="Tell a C++ build where hvdcpp is. To start a job, use hvdrun."
    )
    parser.add_argument("--version", action="version", version=__version__)
    parser.add_argument(
        "--cmake-dir",
        action="store_true",
        required=True,
        help="print the folder to pass to CMake as hvdcpp_DIR, or in CMAKE_PREFIX_PATH",
    )
    parser.parse_args()
    folder = Path(__file__).resolve().with_name("cmake")
    if not (folder / "hvdcppConfig.cmake").is_file():
        parser.exit(1, f"{folder.parent} has no C++ library. Install hvdcpp with pip.\n")
    print(folder)


if __name__ == "__main__":
    _main()
