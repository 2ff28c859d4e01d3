"""What an AMD GPU's gfx name says about it."""

import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple, Self

from pjrtctx._targets.target import BFLOAT16, FLOAT16, FLOAT32
from pjrtctx._types.dtypes import DType

CDNA = (0x908, 0x90A, 0x942, 0x950)
APUS = (0x801, 0x902, 0x90C, 0x1013, 0x1033, 0x1035, 0x1036, 0x1103, *range(0x1150, 0x1160))


class Card(NamedTuple):
    number: int  # the name's digits, which are hexadecimal

    @classmethod
    def from_name(cls, name: str) -> Self | None:
        """From such as `gfx90a:sramecc+:xnack-`. gfx000 is the CPU."""
        digits = re.match(r"gfx([0-9a-f]+)(:|$)", name)
        return cls(number) if digits and (number := int(digits[1], 16)) else None

    @classmethod
    def from_version(cls, version: int) -> Self:
        """From the kernel's gfx_target_version, where 90010 is gfx90a."""
        return cls(int(f"{version // 10000}{version // 100 % 100:x}{version % 100:x}", 16))

    @property
    def name(self) -> str:
        return f"gfx{self.number:x}"

    @property
    def family(self) -> str:
        return "CDNA" if self.number in CDNA else "RDNA" if self.number >= 0x1010 else "GCN"

    @property
    def is_apu(self) -> bool:
        return self.number in APUS

    @property
    def preferred_dtype(self) -> DType:
        if self.family == "CDNA" or self.number >= 0x1100:  # which have matrix units
            return BFLOAT16
        return FLOAT16 if self.number >= 0x900 else FLOAT32

    @property
    def override(self) -> str | None:
        """The HSA_OVERRIDE_GFX_VERSION to suggest when ROCm refuses this card."""
        if self.number in (0x1030, 0x1100):  # which the overrides name
            return None
        return {0x10: "10.3.0", 0x11: "11.0.0"}.get(self.number >> 8)

    def has_hipblaslt(self, installation_folders: Iterable[Path]) -> bool:
        libraries = [folder / "lib/hipblaslt/library" for folder in installation_folders]
        if chosen := os.environ.get("HIPBLASLT_TENSILE_LIBPATH"):
            libraries = [Path(chosen)]
        return any(
            (folder / f"TensileLibrary_lazy_{self.name}{suffix}").exists()
            for library in libraries
            for folder in (library, library / self.name)
            for suffix in (".dat", ".dat.zlib")
        )
