"""Compiles ops/cuda/kernels.cu to the PTX that ships, or with --check compares the two.

It needs no GPU and no toolkit. The pinned compiler is a wheel, which it installs under build/.
"""

from __future__ import annotations

import argparse
import ctypes
import re
import subprocess
import sys
from pathlib import Path

# A driver refuses PTX from a compiler newer than itself, and CUDA 13 has dropped the V100.
COMPILER = "nvidia-cuda-nvrtc-cu12==12.0.140"
# A real architecture has the PTX assembled too, which shows that it is valid.
OPTIONS = ["--gpu-architecture=sm_70", "--std=c++17", "--fmad=false", "-default-device"]

ROOT = Path(__file__).resolve().parents[1]
SOURCE, HEADER, PTX = "ops/cuda/kernels.cu", "ops/cuda/kernel_arguments.h", "ops/cuda/kernels.ptx"


def load_compiler() -> ctypes.CDLL:
    folder = ROOT / "build" / COMPILER.replace("==", "-")
    libraries = folder / "nvidia/cuda_nvrtc/lib"
    if not libraries.exists():
        install = ["pip", "install", "--quiet", "--disable-pip-version-check", "--target", str(folder)]
        subprocess.run([sys.executable, "-m", *install, COMPILER], check=True)
    # The compiler opens this one by its bare name.
    ctypes.CDLL(str(next(libraries.glob("libnvrtc-builtins.so.*"))))
    return ctypes.CDLL(str(libraries / "libnvrtc.so.12"))


def strings(*values: bytes) -> ctypes.Array[ctypes.c_char_p]:
    return (ctypes.c_char_p * len(values))(*values)


def compile_kernels() -> str:
    nvrtc, program = load_compiler(), ctypes.c_void_p()

    def output(kind: str) -> str:
        size = ctypes.c_size_t()
        getattr(nvrtc, f"nvrtcGet{kind}Size")(program, ctypes.byref(size))
        text = ctypes.create_string_buffer(size.value + 1)
        getattr(nvrtc, f"nvrtcGet{kind}")(program, text)
        return text.value.decode()

    source, header = ((ROOT / name).read_bytes() for name in (SOURCE, HEADER))
    status = nvrtc.nvrtcCreateProgram(
        ctypes.byref(program), source, SOURCE.encode(), 1, strings(header), strings(HEADER.encode())
    ) or nvrtc.nvrtcCompileProgram(program, len(OPTIONS), strings(*map(str.encode, OPTIONS)))
    if status != 0 or output("ProgramLog"):
        sys.exit(f"{SOURCE} does not compile cleanly (NVRTC status {status}):\n{output('ProgramLog')}")
    return output("PTX").rstrip() + "\n"


def check_accesses(ptx: str) -> None:
    if ".local" in ptx:
        sys.exit(f"a kernel in {SOURCE} uses local memory, which is slow. Index arrays by constants.")
    for kernel in ptx.split(".entry ")[1:]:
        name = kernel.partition("(")[0]
        vectors = set(re.findall(r"\b(ld|st)\.global\.(?:v4\.\w32|v2\.\w64)\b", kernel))
        if name.startswith("hvd_convert") and vectors != {"ld", "st"}:
            sys.exit(f"{name} in {SOURCE} does not both load and store 16 bytes at a time, which is slow.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="fail if the shipped PTX differs")
    check = parser.parse_args().check
    ptx = compile_kernels()
    check_accesses(ptx)
    if not check:
        (ROOT / PTX).write_text(ptx)
    elif (ROOT / PTX).read_text() != ptx:
        sys.exit(f"{PTX} is not what {SOURCE} compiles to. Run `make ptx` and commit the result.")


if __name__ == "__main__":
    main()
