"""Asks a framework for its version and its GPUs: python -m gpu_tests.probe NAME"""

from __future__ import annotations

import importlib
import json
import sys
from typing import Any

MARK = "probe found: "


def _gpus(name: str, module: Any) -> list[str]:
    if name == "torch":
        count = module.cuda.device_count() if module.cuda.is_available() else 0
        return [module.cuda.get_device_name(number) for number in range(count)]
    if name == "jax":
        return [device.device_kind for device in module.devices() if device.platform == "gpu"]
    if name == "tensorflow":
        return [device.name for device in module.config.list_physical_devices("GPU")]
    return [f"gpu({number})" for number in range(module.context.num_gpus())]


def main(name: str) -> None:
    module = importlib.import_module(name)
    found = {"version": str(module.__version__), "gpus": _gpus(name, module)}
    if name == "torch" and found["gpus"]:
        has_nccl = module.distributed.is_available() and module.distributed.is_nccl_available()
        nccl = ".".join(map(str, module.cuda.nccl.version())) if has_nccl else "none"
        found["version"] = f"{found['version']} with CUDA {module.version.cuda} and NCCL {nccl}"
    print(f"\n{MARK}{json.dumps(found)}", flush=True)


if __name__ == "__main__":
    main(sys.argv[1])
