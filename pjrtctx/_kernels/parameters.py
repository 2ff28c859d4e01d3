"""Fills in the parameters of the kernels, for compiled programs and for the interpreter alike."""

import math
from collections.abc import Sequence
from typing import NamedTuple, Self

from pjrtctx._kernels import plain
from pjrtctx._kernels.expressions import bits
from pjrtctx._kernels.native import CHOICES, PANEL_WIDTH, Fields, struct

MAX_TAPS = 256  # matmul.h has the same number
MOST_DILATION = 48  # of which toom_cook.h has room for every phase
BLOCK_STEP = 16  # of which a block of weights must be a multiple
# The custom calls that stand for such products until the passes. The second may round its rows.
BLOCK_MATMULS = "pjrtctx_block_matmul", "pjrtctx_rounding_block_matmul"
LIMITED_ATTENTION = "pjrtctx_limited_attention"
PLACEHOLDERS = *BLOCK_MATMULS, LIMITED_ATTENTION, *(plain.PREFIX + name for name in plain.KERNELS)
LEAST_CHANNELS = 4  # of a depthwise window; with fewer, most of each vector is wasted


class Window(NamedTuple):
    """Each field has the vertical and then the horizontal value. A sequence is a one-line image."""

    image: tuple[int, ...]
    result: tuple[int, ...]
    taps: tuple[int, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    before: tuple[int, ...]
    after: tuple[int, ...]

    @classmethod
    def padded(cls, *sizes: Sequence[int], padding: Sequence[int]) -> Self:
        ends = (0,) * (4 - len(padding)) + tuple(padding)
        both = [(1,) * (2 - len(each)) + tuple(each) for each in sizes]
        return cls._make([*both, ends[0::2], ends[1::2]])

    def always_meets_image(self) -> bool:
        """Returns whether every window is sure to have a pixel that is not padding."""
        axes = zip(self.taps, self.dilations, self.before, self.after, strict=True)
        return all(dilation == 1 and max(ends) < taps for taps, dilation, *ends in axes)

    def runs(self, groups: int) -> int:
        """Returns how many runs of memory a window has. Taps that lie side by side make one."""
        return self.taps[0] * (1 if self.dilations[1] == 1 and groups == 1 else self.taps[1])


def epilogue(
    steps: Sequence[Fields], arrays: int, rooms: Sequence[int] = (), out_type: str = "FLOAT32"
) -> list[int]:
    """Returns what follows a kernel's own parameters: a Header and the steps. See epilogue.h."""
    header = [len(steps), arrays, CHOICES.get(out_type, 0), *rooms, *[0] * (3 - len(rooms))]
    return header + [number for step in steps for number in struct("Step", **step)]


def product(items: int, m: int, n: int, k: int, height: int = 1, width: int = 1) -> Fields:
    """`k` is in words of four bytes. The rows are images of `height` by `width`."""
    fields: Fields = {"m": m, "n": n, "k": k, "columns": n, "items": items, "item_rows": m}
    fields |= {"a_item_stride": m * k, "height": height, "width": width, "taps_y": 1, "taps_x": 1}
    fields |= {"x_stride": k, "y_stride": width * k, "image_stride": height * width * k}
    return fields | {"step_y": 1, "step_x": 1}


def blocks(k: int, length: int, count: int, has_zeros: bool, rounds: int) -> Fields:
    """Describes columns of `length` bytes, each with `k` weights in `count` blocks."""
    if k not in (length, 2 * length) or k % (BLOCK_STEP * count):
        raise ValueError(f"{length} bytes are not {k} weights in {count} blocks")
    fields: Fields = {"layout": "PANELS", "weight_type": "BYTES" if k == length else "NIBBLES"}
    fields |= {"group_size": k // count, "zero_stride": PANEL_WIDTH * has_zeros}
    return fields | {"rounds": rounds}


def limited_attention(queries: Sequence[int], keys: Sequence[int], size: int) -> Fields:
    """The shapes are [items, m, heads, depth] and [items, heads, n, depth]. Values have `size`."""
    (items, m, heads, depth), (_, shared, n, _) = queries, keys
    fields: Fields = {"items": items, "heads": heads, "m": m, "columns": n, "depth": depth}
    fields |= {"size": size, "group": heads // shared, "k_scale": bits(1), "has_limits": 1}
    fields |= {"q_item": m * heads * depth, "q_head": depth, "q_row": heads * depth}
    fields |= {"k_item": shared * n * depth, "k_head": n * depth, "k_row": 1, "k_column": depth}
    return fields | {"v_item": shared * n * size, "v_head": n * size, "v_row": size, "v_column": 1}


def convolution(
    window: Window, images: int, inputs: int, outputs: int, groups: int, weight: Fields
) -> Fields:
    """The matmul kernel reads each window as a row. `inputs` is a group's channels, in words."""
    lines, width = map(sum, zip(window.before, window.image, window.after, strict=True))
    channels, runs = inputs * groups, window.runs(groups)
    line = width * channels
    is_packed = groups == 1 and (weight["layout"], weight["weight_type"]) == ("PANELS", "FLOAT32")
    return weight | {
        "m": images * math.prod(window.result),
        "n": outputs // groups,
        "k": math.prod(window.taps) // runs * inputs,
        "columns": outputs,
        "items": groups,
        "a_item_stride": inputs,
        "item_columns": outputs // groups,
        "height": window.result[0],
        "width": window.result[1],
        "image_stride": lines * line,
        "y_stride": window.strides[0] * line,
        "x_stride": window.strides[1] * channels,
        "step_y": window.strides[0],
        "step_x": window.strides[1],
        "taps_y": window.taps[0],
        "taps_x": runs // window.taps[0],
        "tap_y_stride": window.dilations[0] * line,
        "tap_x_stride": window.dilations[1] * channels,
        "lines": window.image[0] if any(window.before + window.after) else 0,
        "padded_lines": lines,
        "top": window.before[0],
        "line_size": window.image[1] * channels,
        "padded_line_size": line,
        "left": window.before[1] * channels,
        "is_for_winograd": is_packed and _suits_winograd(window, images, inputs, outputs),
        "is_for_toom_cook": is_packed and _suits_toom_cook(window, inputs, outputs),
    }


def _suits_toom_cook(window: Window, inputs: int, outputs: int) -> bool:
    is_line = window.image[0] == window.result[0] == window.taps[0] == 1 and not window.before[0]
    is_plain = is_line and window.strides[1] == 1 and window.dilations[1] <= MOST_DILATION
    is_faster = (
        3 <= window.taps[1] <= MAX_TAPS and window.result[1] >= 256 and min(inputs, outputs) >= 32
    )
    return is_plain and is_faster and not inputs % (PANEL_WIDTH // 2)


def _suits_winograd(window: Window, images: int, inputs: int, outputs: int) -> bool:
    patches = images * math.prod(-(-size // 4) for size in window.result)
    is_plain = window.taps == (3, 3) and window.strides == window.dilations == (1, 1)
    # For each pair of channels, a patch costs as much as 45 multiplications, and the weights 150.
    is_faster = 45 * patches + 150 < 9 * images * math.prod(window.result)
    return is_plain and is_faster and min(inputs, outputs) >= 16 and not inputs % (PANEL_WIDTH // 2)


def depthwise(
    window: Window, images: int, channels: int, combination: str, zero: int | None = None
) -> Fields:
    """With a `zero`, the image is of unsigned bytes, from which that is taken."""
    pairs = {
        ("image_height", "image_width"): window.image,
        ("height", "width"): window.result,
        ("taps_y", "taps_x"): window.taps,
        ("stride_y", "stride_x"): window.strides,
        ("dilation_y", "dilation_x"): window.dilations,
        ("top", "left"): window.before,
        ("images", "columns"): (images, channels),
    }
    start = bits(-math.inf if combination == "LARGEST" else 0)
    fields: Fields = {"combination": combination, "start": start}
    fields |= {} if zero is None else {"type": "UINT8", "zero": zero}
    return fields | {
        name: n for names, sizes in pairs.items() for name, n in zip(names, sizes, strict=True)
    }
