"""The command line. The flags of a sweep have the names and defaults that they have in nccl-tests."""

from __future__ import annotations

import argparse
import math
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NoReturn

from hvdcpp import __version__

# Each with its spelling in nccl-tests.
COLLECTIVES = {
    "allreduce": "all_reduce",
    "allgather": "all_gather",
    "broadcast": None,
    "reducescatter": "reduce_scatter",
    "alltoall": None,
    "sendrecv": None,
}
DATATYPES = ("int8", "uint8", "int32", "int64", "half", "float", "double", "bfloat16")
OPS = ("sum", "prod", "max", "min", "avg")
MODELS = ("wide", "deep", "transformer")
FRAMEWORKS = ("torch", "tensorflow", "jax")
ALL = "all"


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        # One line, because every rank prints it.
        self.exit(2, f"{self.prog}: {message}. See {self.prog} --help.\n")


def _size(text: str) -> int:
    match = re.fullmatch(r"(\d{1,15}(?:\.\d+)?)([KMG]I?)?B?", text.upper())
    if match is None:
        raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 4096, 4K, 1.5M or 2G")
    return int(float(match[1]) * (1 << 10 * " KMG".index((match[2] or " ")[0])))


def _at_least(lowest: int) -> Callable[[str], int]:
    def convert(text: str) -> int:
        if not text.isdecimal() or int(text) < lowest:
            raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from {lowest} up")
        return int(text)

    return convert


def _root(text: str) -> int | str:
    return text if text == ALL else _at_least(0)(text)


def _positive(text: str) -> float:
    try:
        if 0 < float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a number above 0")


def _offsets(text: str) -> list[int]:
    if not re.fullmatch(r"[+-]?\d{1,9}(,[+-]?\d{1,9})*", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a list of bytes such as 0,4,-16")
    return list(dict.fromkeys(map(int, text.split(","))))


def _only_one(text: str) -> int:
    if text != "1":
        raise argparse.ArgumentTypeError("a rank has one thread and one GPU; start more ranks instead")
    return 1


def _model(text: str) -> str:
    if text not in MODELS:
        raise argparse.ArgumentTypeError(f"{text!r} is none of {', '.join(MODELS)}")
    return text


def _add_common_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--device", choices=["cpu", "cuda"], help="where tensors are (cuda if every rank sees a GPU)")
    add("--torch-distributed", action="store_true", help='also run the torch.distributed backend "hvdcpp"')
    add("-J", "--json", "--output_file", type=Path, metavar="FILE", help="save the results as JSON")
    add("--plot", type=Path, metavar="FILE", help="draw the results, as .png, .svg or .pdf; needs matplotlib")


def _add_sweep_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("-b", "--minbytes", type=_size, metavar="SIZE", help="the first size (32M); K, M and G are binary")
    add("-e", "--maxbytes", type=_size, metavar="SIZE", help="the last size (32M)")
    add("-i", "--stepbytes", type=_size, default=1 << 20, metavar="SIZE", help="step between sizes (1M)")
    add("-f", "--stepfactor", type=_at_least(1), default=1, metavar="N", help="factor between sizes instead")
    add("-n", "--iters", type=_at_least(1), default=20, metavar="N", help="timed calls in a turn (20)")
    add("-w", "--warmup_iters", type=_at_least(0), default=1, metavar="N", help="calls before them (1)")
    add("--rounds", type=_at_least(1), metavar="N", help="turns of each library (what fits in 1 s, up to 9)")
    add("-d", "--datatype", choices=[*DATATYPES, ALL], default="float", help="(float)")
    add("-o", "--op", choices=[*OPS, ALL], default="sum", help="(sum)")
    add("-r", "--root", type=_root, default=0, metavar="RANK", help="the root of a broadcast, or all (0)")
    add("-c", "--check", type=_at_least(0), default=1, metavar="N", help="checked calls at each size (1)")
    add("-a", "--average", type=int, choices=range(4), default=1, help="rank 0's time, mean, min, max (1)")
    add("--offset", type=_offsets, metavar="BYTES,...", help="put tensors so far past a page boundary")
    add("-g", "--ngpus", "-t", "--nthreads", type=_only_one, help=argparse.SUPPRESS)
    add(
        "--compare", action="store_true", help="also run MPI, oneCCL, Gloo and NCCL, where they are installed"
    )


def _add_training_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("models", nargs="*", type=_model, metavar="MODEL", help=f"{', '.join(MODELS)} (all three)")
    add("--framework", choices=FRAMEWORKS, default="torch", help="whose adapter and peer race (torch)")
    add("-n", "--iters", type=_at_least(1), default=15, metavar="N", help="timed turns of each (15)")
    add("--scale", type=_positive, default=1.0, metavar="X", help="multiplies the number of layers (1)")
    add("--compile", action="store_true", help="run every engine's model under torch.compile")
    add("--compile-backend", metavar="NAME", help="torch.compile's backend (inductor); implies --compile")
    add("--compression", action="store_true", help="also run Compression.int8, and DDP with its fp16 hook")
    add("--compare", action="store_true", help=argparse.SUPPRESS)  # Training always compares.


def _build_parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="hvdbench",
        description="Time hvdcpp and its peers. Start it as any job: hvdrun -np 2 hvdbench allreduce",
    )
    parser.add_argument("-v", "--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, alias in COLLECTIVES.items():
        sweep = commands.add_parser(name, aliases=[alias] if alias else [], help=f"sweep {name} over sizes")
        sweep.set_defaults(command=name)
        _add_sweep_flags(sweep)
        _add_common_flags(sweep)
    train = commands.add_parser("train", help="race a training step against the framework's own")
    train.set_defaults(command="train")
    _add_training_flags(train)
    _add_common_flags(train)
    return parser


def _settle_sizes(parser: argparse.ArgumentParser, options: argparse.Namespace) -> None:
    usual = 32 << 20
    if options.maxbytes is None:
        options.maxbytes = max(usual, options.minbytes or 0)
    if options.minbytes is None:
        options.minbytes = min(usual, options.maxbytes)
    if options.minbytes > options.maxbytes:
        parser.error(f"-b is {options.minbytes} bytes, which is more than the {options.maxbytes} of -e")
    if options.stepfactor == 1 and options.stepbytes == 0:
        parser.error("with -i 0 the size never grows; give a larger step, or -f 2")


def _refuse_flags_of_torch(parser: argparse.ArgumentParser, options: argparse.Namespace) -> None:
    given = {
        "--compile": options.compile,
        "--compression": options.compression,
        "--torch-distributed": options.torch_distributed,
        "--device cuda": options.device == "cuda",
    }
    for flag, is_given in given.items():
        if is_given:
            parser.error(f"{flag} is only for torch; leave it out with --framework {options.framework}")


def parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    """Exits with one line if the flags are bad."""
    parser = _build_parser()
    options = parser.parse_args(arguments)
    if options.command == "train":
        options.models = list(dict.fromkeys(options.models or MODELS))
        options.compile_backend = options.compile_backend or ("inductor" if options.compile else None)
        options.compile = options.compile_backend is not None
        if options.framework != "torch":
            _refuse_flags_of_torch(parser, options)
    else:
        _settle_sizes(parser, options)
    return options
