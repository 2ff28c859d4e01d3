"""The NVIDIA cards that can be compiled for without having one. The figures are OpenXLA's."""

from pjrtctx._targets.target import Absent
from pjrtctx._types.errors import ArgumentError

# XLA divides by several of these, so none may be left out.
_EVERY_CARD = {
    "threads_per_block_limit": 1024,
    "threads_per_warp": 32,
    "threads_per_core_limit": 2048,
    "shared_memory_per_block": 48 * 1024,
    "registers_per_core_limit": 2**16,
    "registers_per_block_limit": 2**16,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 2**16 - 1,
    "block_dim_limit_z": 2**16 - 1,
}
_FIELDS = (
    *("core_count", "fpus_per_core", "clock_rate_ghz", "l2_cache_size", "memory_bandwidth"),
    *("shared_memory_per_core", "shared_memory_per_block_optin", "device_memory_size"),
)
_CARDS = {
    "a100": (
        "NVIDIA A100-SXM4-80GB",
        8,
        (108, 64, 1.41, 40 * 2**20, 2_039_040_000_000, 164 * 1024, 163 * 1024, 85_100_068_864),
    ),
    "h100": (
        "NVIDIA H100 80GB HBM3",
        9,
        (132, 128, 1.98, 50 * 2**20, 3_352_320_000_000, 228 * 1024, 227 * 1024, 84_942_979_072),
    ),
}


def absent(name: str) -> Absent:
    if name not in _CARDS:
        raise ArgumentError(f"{name!r} is not a known card; there are {', '.join(_CARDS)}")
    kind, major, figures = _CARDS[name]
    fields = {**_EVERY_CARD, **dict(zip(_FIELDS, figures, strict=True))}
    listed = " ".join(f"{field}: {value}" for field, value in fields.items())
    features = "ACCELERATED_FEATURES" if major >= 9 else "NONE"
    config = (
        f"gpu_device_info {{ {listed} name: '{kind}' "
        f"cuda_compute_capability {{ major: {major} feature_extension: {features} }} }} "
        f"platform_name: 'CUDA' device_description_str: '{kind}'"
    )
    return Absent("", {"topology": "1x1x1", "target_config": config}, figures[-1], f"{major}.0")
