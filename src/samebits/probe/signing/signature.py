"""Writes what a trainer runs on, once, with its first step. Whatever cannot be found out is left out."""

from __future__ import annotations

import contextlib
import json
import os
import re
import sys
from collections.abc import Callable, Mapping
from dataclasses import asdict
from typing import Any

import torch

from ...model.platforms import IMPORTS_SUFFIX, IMPORTS_VARIABLE, Platform, Program
from ...model.records import Frame, encode_json
from ..modules import Census
from ..steps import StepDetector
from .battery import signature_of
from .program import identify, loaded_files

# Those that compute, draw or order something in training, if the program has loaded them.
_LIBRARIES = (
    *("numpy", "scipy", "sklearn", "pandas", "PIL", "cv2", "triton", "torchvision", "torchaudio", "timm"),
    *("transformers", "tokenizers", "datasets", "accelerate", "peft", "diffusers", "lightning", "pytorch_lightning"),
    *("deepspeed", "flash_attn", "xformers", "transformer_engine", "bitsandbytes"),
)
_VARIABLES = (
    *("ATEN_CPU_CAPABILITY", "MKL_CBWR", "MKL_ENABLE_INSTRUCTIONS", "ONEDNN_MAX_CPU_ISA", "DNNL_MAX_CPU_ISA"),
    *("ONEDNN_DEFAULT_FPMATH_MODE", "OPENBLAS_CORETYPE", "CUBLAS_WORKSPACE_CONFIG", "NVIDIA_TF32_OVERRIDE"),
    *("TORCH_ALLOW_TF32_CUBLAS_OVERRIDE", "NCCL_ALGO", "NCCL_PROTO", "TORCHDYNAMO_DISABLE"),
)
_PLAIN_VALUE = re.compile(r"[\w:,.^+-]{0,32}")

_Facts = Mapping[str, Callable[[], object]]

_SETTINGS: _Facts = {
    "default dtype": torch.get_default_dtype,
    "deterministic algorithms": torch.are_deterministic_algorithms_enabled,
    "flushing of denormals": lambda: sys.float_info.min / 2 == 0,
    "oneDNN": lambda: torch.backends.mkldnn.enabled,
    "oneDNN's matmul precision": lambda: torch.backends.mkldnn.matmul.fp32_precision,  # type: ignore[attr-defined]
    "flash attention": torch.backends.cuda.flash_sdp_enabled,
}
_CUDA_SETTINGS: _Facts = {
    "CUDA's matmul precision": lambda: torch.backends.cuda.matmul.fp32_precision,
    "cuDNN's convolution precision": lambda: torch.backends.cudnn.conv.fp32_precision,  # type: ignore[attr-defined]
    "reduced-precision sums in float16": lambda: torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction,
    "reduced-precision sums in bfloat16": lambda: torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction,
    "cuDNN": lambda: torch.backends.cudnn.enabled,
    "cudnn.benchmark": lambda: torch.backends.cudnn.benchmark,
    "cudnn.deterministic": lambda: torch.backends.cudnn.deterministic,
    "memory-efficient attention": torch.backends.cuda.mem_efficient_sdp_enabled,
    "cuDNN attention": torch.backends.cuda.cudnn_sdp_enabled,
}


def install(detector: StepDetector) -> None:
    def sign(step: int, census: Census) -> None:
        if step == 1:  # of a forked child too
            with contextlib.suppress(Exception):
                platform = platform_of([weight for _, weight in census.weights], identify(detector.plan.pins))
                detector.writer.write(encode_json(Frame.PLATFORM, asdict(platform)))

    listed = 0

    def list_imports(step: int, _census: Census) -> None:
        nonlocal listed
        if step == 1 or len(sys.modules) != listed:
            listed = len(sys.modules)
            with open(os.path.join(detector.plan.records, f"{os.getpid()}{IMPORTS_SUFFIX}"), "a") as file:
                file.write(json.dumps(loaded_files()) + "\n")

    detector.on_step.append(sign)
    if os.environ.get(IMPORTS_VARIABLE):
        detector.on_step.append(list_imports)


def platform_of(weights: list[torch.Tensor], program: Program) -> Platform:
    """Call it unobserved."""
    devices = {weight.device.type: weight.device for weight in weights if not weight.is_meta}
    versions: dict[str, Callable[[], object]] = {"python": lambda: sys.version.split()[0]}
    versions |= {"torch": lambda: torch.__version__, "libc": lambda: os.confstr("CS_GNU_LIBC_VERSION")}
    hardware: dict[str, Callable[[], object]] = {"CPU": _cpu_name, "architecture": lambda: os.uname().machine}
    hardware["instruction set"] = torch.backends.cpu.get_cpu_capability
    settings = dict(_SETTINGS)
    left_out = []
    # The first convolution loads cuDNN into the device's memory, and a benchmarked one need not repeat.
    if torch.backends.cudnn.benchmark or not any(weight.dim() > 2 for weight in weights):
        left_out.append("convolution")
    if "cuda" in devices:
        versions["CUDA"] = lambda: torch.version.cuda or torch.version.hip
        if not left_out:
            versions["cuDNN"] = torch.backends.cudnn.version
        hardware["GPU"] = lambda: torch.cuda.get_device_name(devices["cuda"])
        settings |= _CUDA_SETTINGS
    signature = {}
    for kind, device in {**devices, "cpu": torch.device("cpu")}.items():  # data is made on the CPU in any case
        with contextlib.suppress(Exception):
            signature[kind] = signature_of(device, left_out if kind != "cpu" else ())
    return Platform(
        versions=_found(versions) | _library_versions(),
        hardware=_found(hardware),
        threads=torch.get_num_threads(),
        settings=_found(settings),
        variables={name: _plain(os.environ[name]) for name in _VARIABLES if name in os.environ},
        signature=signature,
        program=program,
    )


def _found(facts: _Facts) -> dict[str, str]:
    found = {}
    for name, ask in facts.items():
        with contextlib.suppress(Exception):
            found[name] = str(ask())
    return found


def _library_versions() -> dict[str, str]:
    modules: dict[str, Any] = {name: sys.modules[name] for name in _LIBRARIES if sys.modules.get(name) is not None}
    fields = {name: object.__getattribute__(module, "__dict__") for name, module in modules.items()}
    return {name: str(own["__version__"]) for name, own in fields.items() if "__version__" in own}


def _plain(value: str) -> str:
    return value if _PLAIN_VALUE.fullmatch(value) else "set"


def _cpu_name() -> str:
    with open("/proc/cpuinfo", errors="replace") as file:
        first = file.read(8192).split("\n\n")[0]
    fields = {name.strip(): value.strip() for name, _, value in (line.partition(":") for line in first.splitlines())}
    if "model name" in fields and "model" in fields:  # a virtual machine's name may not tell generations apart
        return f"{fields['model name']} (family {fields.get('cpu family')}, model {fields['model']})"
    return f"Arm {fields['CPU implementer']}, part {fields['CPU part']}"
