"""Targets: where a result will run. That decides what passes may emit, and where it is verified.

It imports no TensorFlow, since a client resolves `host` on its own machine.
"""

from __future__ import annotations

import enum
import functools
import os
import platform
from dataclasses import dataclass, field, replace
from pathlib import Path

from graphwright_protos.errors import InvalidInputError
from graphwright_protos.v1.rewriter_pb2 import ErrorReason
from graphwright_rewriters.support.phrases import did_you_mean

HOST = "host"
_XLA = "+xla"


class Feature(enum.Flag):
    """What a host may offer, and what a pass or a model may need."""

    TENSORFLOW = enum.auto()
    CPU = enum.auto()
    """The work is done there, so its kernels may be named and its timings hold."""
    GPU = enum.auto()
    ONEDNN = enum.auto()
    VNNI = enum.auto()
    BFLOAT16 = enum.auto()
    XLA = enum.auto()


NOTHING = Feature(0)
FEATURE_NAMES = {
    Feature.TENSORFLOW: "TensorFlow's own kernels",
    Feature.CPU: "a CPU's kernels",
    Feature.GPU: "a GPU",
    Feature.ONEDNN: "oneDNN on x86-64 Linux with AVX2",
    Feature.VNNI: "a processor with int8 instructions (VNNI)",
    Feature.BFLOAT16: "a processor with bfloat16 instructions",
    Feature.XLA: "XLA",
}

_PORTABLE = Feature.TENSORFLOW | Feature.CPU
# Among those for a CPU, each has all that the one before it has.
PLATFORMS = {
    "portable": _PORTABLE,
    "x86": _PORTABLE | Feature.ONEDNN,
    "x86-vnni": _PORTABLE | Feature.ONEDNN | Feature.VNNI,
    "x86-bf16": _PORTABLE | Feature.ONEDNN | Feature.VNNI | Feature.BFLOAT16,
    "gpu": Feature.TENSORFLOW | Feature.GPU,
}
# The flags of `/proc/cpuinfo`, of which each platform needs one. AMX comes with those of AVX-512.
_INSTRUCTIONS = {
    "x86": {"avx2"},
    "x86-vnni": {"avx_vnni", "avx512_vnni"},
    "x86-bf16": {"avx512_bf16"},
}
# What oneDNN still uses of those under `ONEDNN_MAX_CPU_ISA`. Any other value leaves it all of them.
_ISA_LIMITS: dict[str, set[str]] = {
    "SSE41": set(),
    "AVX": set(),
    "AVX2": {"avx2"},
    "AVX2_VNNI": {"avx2", "avx_vnni"},
    "AVX2_VNNI_2": {"avx2", "avx_vnni"},
    "AVX512_CORE": {"avx2"},
    "AVX512_CORE_VNNI": {"avx2", "avx512_vnni"},
    "AVX512_CORE_BF16": {"avx2", "avx512_vnni", "avx512_bf16"},
}


@dataclass(frozen=True)
class Target:
    platform: str
    features: Feature
    is_default: bool = field(default=False, compare=False)
    """Whether nobody chose it, so that a pipeline which asks for XLA may have it."""

    @classmethod
    def parse(cls, text: str) -> Target:
        """`host` stands for the machine of this process."""
        spelled = "".join(text.lower().split())
        name = spelled.removesuffix(_XLA)
        if name not in (known := [*PLATFORMS, HOST]):
            raise InvalidInputError(
                ErrorReason.INVALID_OPTION,
                f"There is no target {text!r}.{did_you_mean(name, known)} Choose among "
                f"{', '.join(known)}, each with or without {_XLA}.",
            )
        target = cls.named(("gpu" if _has_gpu() else _processor()) if name == HOST else name)
        return target.with_xla() if spelled != name else target

    @classmethod
    def named(cls, platform: str) -> Target:
        return cls(platform, PLATFORMS[platform])

    @classmethod
    def least_with(cls, features: Feature) -> Target:
        """A graph that has kernels for both kinds of device takes a GPU."""
        wanted = Feature.GPU if Feature.GPU in features else features & ~Feature.XLA
        target = cls.named(next(name for name, has in PLATFORMS.items() if wanted in has))
        return target.with_xla() if Feature.XLA in features else target

    def __str__(self) -> str:
        return self.platform + _XLA * self.has(Feature.XLA)

    def has(self, features: Feature) -> bool:
        return features in self.features

    @property
    def oldest_tensorflow(self) -> str:
        """Newer processors may have oneDNN's newer kernels, such as that for hard swish."""
        return "2.17" if self.has(Feature.VNNI) else "2.13"

    def with_xla(self) -> Target:
        return replace(self, features=self.features | Feature.XLA)

    def lacks(self, features: Feature) -> str:
        """Those of the features that it does not have, in words."""
        return " and ".join(FEATURE_NAMES[feature] for feature in features & ~self.features)

    def obstacle_here(self) -> str | None:
        """Why this machine cannot stand in for it, to verify or to time a model."""
        if self.has(Feature.GPU):
            return f"The target {self} needs a GPU, and Graphwright runs models on a CPU alone."
        if lacking := Target.named(_processor()).with_xla().lacks(self.features):
            return f"The target {self} needs {lacking}, which the machine that does the work lacks."
        return None


DEFAULT_TARGET = replace(Target.named("portable"), is_default=True)
LITERT = Target("litert", Feature.CPU)
"""That of a `.tflite` output. Callers choose it by the output's name."""


def _processor() -> str:
    """The platform with the most features that oneDNN would use on this machine."""
    limit = os.environ.get("ONEDNN_MAX_CPU_ISA") or os.environ.get("DNNL_MAX_CPU_ISA", "")
    usable = _cpu_flags() & _ISA_LIMITS.get(limit.upper(), _cpu_flags())
    best = "portable"
    for name, instructions in _INSTRUCTIONS.items():
        if not instructions & usable:
            break
        best = name
    return best


@functools.cache
def _cpu_flags() -> frozenset[str]:
    is_x86_linux = (platform.system(), platform.machine()) == ("Linux", "x86_64")
    return frozenset(Path("/proc/cpuinfo").read_text().split() if is_x86_linux else ())


def _has_gpu() -> bool:
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    return not is_hidden and any(Path("/dev").glob("nvidia[0-9]*"))
