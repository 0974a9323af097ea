"""The hvdbench command."""

from __future__ import annotations

import importlib
import signal
import sys
from argparse import Namespace
from collections.abc import Callable, Sequence

from hvdcpp._bench import flags

_RUNS = {"torch": "torch_run", "tensorflow": "graphs.tensorflow_run", "jax": "graphs.jax_run"}


def _as_a_rank(run: Callable[[Namespace], None], options: Namespace) -> int:
    import hvdcpp._core as hvd
    from hvdcpp._bench import files
    from hvdcpp._bench.together import RefusalError

    hvd.init()
    try:
        files.check(options)
        run(options)
    except RefusalError as refusal:
        # One rank fails for all, so that the launcher shows the message once.
        if hvd.rank() == 0:
            print(f"hvdbench: {refusal}", file=sys.stderr)
            return 1
    return 0


def main(arguments: Sequence[str] | None = None) -> int:
    options = flags.parse(arguments)
    framework = options.framework if options.command == "train" else "torch"
    try:
        # The adapter comes first, because its error says what to install.
        importlib.import_module(f"hvdcpp.{framework}")
        module = importlib.import_module(f"hvdcpp._bench.{_RUNS[framework]}")
    except ImportError as error:
        print(f"hvdbench: {error}", file=sys.stderr)
        return 1
    try:
        return _as_a_rank(module.run, options)
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
