"""Works around the faults of XLA's compilers.

A compiler is known by the StableHLO version that it reports. Delete an erratum once no supported
compiler is older than its `fixed_in`. Every rewrite edits operations in place and erases none, so
one walk over the program serves them all.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import NamedTuple

from pjrtctx._compiler.ir import mlir
from pjrtctx._compiler.ir.mlir import Module, Operation, ir
from pjrtctx._compiler.legalize.errata import algebra, arithmetic, control, cudnn, indexing, padding
from pjrtctx._types.options import XlaOverride

Version = tuple[int, ...]

# The first version after the CPU plugin's, then those of two releases of jaxlib.
AFTER_CPU_PLUGIN, JAXLIB_0_10_2, JAXLIB_0_12_2, NEVER = (1, 13, 4), (1, 17, 0), (1, 27, 4), (9999,)
CPU, GPUS = ("cpu",), ("cuda", "rocm")


class Erratum(NamedTuple):
    report: str  # upstream's, or "" if our own tests found the fault
    trigger: str
    operations: str  # the names of those that `rewrite` looks at
    rewrite: Callable[[Operation], None] | None = None
    only_on: tuple[str, ...] = ()  # the targets that have the fault, if not all do
    since: Version = ()
    fixed_in: Version = JAXLIB_0_12_2
    options: Mapping[str, XlaOverride] = {}  # for a fault that no rewrite can avoid
    applies_to: Callable[[Operation], bool] = lambda op: True


_WINDOWS, _INDEXED = (
    "convolution reduce_window",
    "dynamic_slice dynamic_update_slice gather scatter",
)
_FUNCTIONS = "composite custom_call"  # the other two ways to write a function of CHLO

ERRATA = (
    Erratum(
        "openxla/xla#48713 openxla/xla#48875",
        "A convolution or a window has negative padding",
        _WINDOWS,
        padding.crop_before_window,
    ),
    Erratum(
        "",
        "A convolution dilates an unpadded axis of its input by the size of its kernel",
        "convolution",
        padding.dilate_before_convolution,
        fixed_in=NEVER,
    ),
    Erratum("openxla/xla#48715", "A pad crops, and feeds a window", "pad", padding.crop_by_slicing),
    Erratum(
        "",
        "A pad of an axis of size 1 feeds a window",
        "reduce_window",
        padding.hide_pad_from_window,
    ),
    Erratum(
        "openxla/xla#48716",
        "A scatter's index vectors are empty",
        "scatter",
        indexing.give_scatter_an_index,
        only_on=CPU + GPUS,
    ),
    Erratum(
        "openxla/xla#48717 openxla/xla#48718",
        "An index is unsigned, or narrower than 32 bits",
        _INDEXED,
        indexing.widen_indices,
    ),
    Erratum(
        "openxla/xla#49121 openxla/xla#48024",
        "A dynamic slice is sliced or updated again, and a start needs clamping",
        _INDEXED,
        indexing.separate_nested_slices,
    ),
    Erratum(
        "openxla/xla#49176",
        "An array is updated from its own elements, and then gains or loses an axis of size 1",
        "dynamic_update_slice scatter",
        indexing.finish_update,
        only_on=CPU,
    ),
    Erratum(
        "openxla/xla#34260",
        "A constant is gathered or otherwise rearranged, and arithmetic follows",
        "gather scatter transpose convolution dot_general",
        arithmetic.keep_layout,
        fixed_in=JAXLIB_0_10_2,
    ),
    Erratum(
        "openxla/xla#48454", "A loop counts in steps above 1", "while", control.hide_trip_count
    ),
    Erratum(
        "openxla/xla#38964",
        "A constant is bitcast to or from a type of under 8 bits",
        "bitcast_convert",
        arithmetic.keep_narrow_bitcast,
    ),
    Erratum(
        "",
        "The maximum or minimum of constants has a NaN",
        "maximum minimum clamp",
        arithmetic.keep_nans,
    ),
    Erratum(
        "",
        "An integer convolution of constants overflows, and saturates where a run would wrap",
        "convolution",
        arithmetic.keep_integer_convolution,
        fixed_in=NEVER,
    ),
    Erratum(
        "",
        "Negative constants are compared, and the comparison does not say that it is signed",
        "compare",
        arithmetic.state_signedness,
    ),
    Erratum(
        "",
        "A clamp's lower bound is above its upper bound, and a maximum follows",
        "clamp",
        arithmetic.hide_crossed_bounds,
    ),
    Erratum(
        "",
        "A batched product of bfloat16 gives float32, which fails when it runs",
        "dot_general",
        arithmetic.widen_operands,
        only_on=CPU,
    ),
    Erratum(
        "openxla/stablehlo#2971",
        "A constant integer is divided by zero",
        "divide remainder",
        arithmetic.keep_division,
    ),
    Erratum(
        "",
        "A division becomes a product, whose factor is out of range or whose last bit matters",
        "divide",
        algebra.keep_divisor,
        fixed_in=NEVER,
    ),
    Erratum(
        "",
        "A division by a broadcast becomes a product",
        "divide",
        algebra.keep_broadcast_divisor,
        only_on=CPU,
        since=AFTER_CPU_PLUGIN,
    ),
    Erratum(
        "",
        "A sum is regrouped around its constants, as in `1 - p + 1e-9`",
        "add subtract",
        algebra.keep_sum,
        fixed_in=NEVER,
    ),
    Erratum(
        "",
        "A product or a quotient is regrouped, as in `(a / b) / c`, or a mask becomes a selection",
        "multiply divide",
        algebra.keep_product,
        fixed_in=NEVER,
    ),
    Erratum(
        "",
        "A NaN is compared with zero, after `abs`, `exp` or a square",
        "compare",
        algebra.keep_nan_unordered,
        fixed_in=NEVER,
    ),
    Erratum(
        "",
        "A product is fused into a sum that reaches a root, a logarithm, a divisor or a comparison",
        "add subtract",
        algebra.round_products,
        fixed_in=NEVER,
    ),
    Erratum(
        "",
        "A product of 8-bit numbers has few terms, some of which its kernel counts twice",
        "dot dot_general",
        only_on=GPUS,
        fixed_in=NEVER,
        options={"xla_gpu_enable_triton_gemm": False},
        applies_to=arithmetic.multiplies_bytes,
    ),
    Erratum(
        "",
        "A convolution reverses its window",
        "convolution",
        cudnn.reverse_kernel,
        only_on=GPUS,
        fixed_in=NEVER,
    ),
    Erratum(
        "",
        "A convolution of integers is refused, or saturates where it should wrap",
        "convolution",
        cudnn.convolve_integers_as_floats,
        only_on=GPUS,
        fixed_in=NEVER,
    ),
    Erratum(
        "",
        "A narrow float is rounded or compared, and is held with more digits than its type has",
        "convert",
        only_on=GPUS,
        fixed_in=NEVER,
        options={"xla_allow_excess_precision": False},
        applies_to=arithmetic.is_rounded_twice,
    ),
    Erratum(
        "",
        "A float32 quotient or root is rounded or compared, and the device only approximates it",
        "divide sqrt",
        arithmetic.round_exactly,
        only_on=("cuda",),
        fixed_in=NEVER,
    ),
    Erratum(
        "openxla/xla#46628 openxla/xla#41784",
        "A signed square, power or absolute value overflows",
        "multiply power abs",
        arithmetic.hide_sign,
    ),
    Erratum(
        "openxla/xla#42732 jax-ml/jax#37919",
        "The inner value of `log(exp(x))`, `pow(exp(a), b)` or `sqrt(x * x)` overflows",
        "log sqrt rsqrt power",
        algebra.keep_inverse,
        fixed_in=NEVER,
    ),
    Erratum(
        "openxla/xla#44936",
        "Complex constants are compared by order",
        "compare",
        arithmetic.compare_parts,
        fixed_in=NEVER,
    ),
    Erratum(
        "jax-ml/jax#39707",
        "float64 `log1p` has an argument near -0.41",
        "log_plus_one",
        arithmetic.accurate_log1p,
        only_on=CPU,
    ),
    Erratum(
        "jax-ml/jax#39707",
        "float64 `atanh` has an argument near 0.41 or -0.41",
        f"chlo.atanh {_FUNCTIONS}",
        arithmetic.accurate_atanh,
        only_on=CPU,
    ),
    Erratum(
        "openxla/xla#41122",
        "float32 `erf` of a large number stops short of 1",
        f"chlo.erf {_FUNCTIONS}",
        arithmetic.saturate_erf,
        only_on=CPU,
        fixed_in=JAXLIB_0_10_2,
    ),
    Erratum(
        "openxla/xla#44705",
        "Both operands of `atan2` fold to zero",
        "atan2",
        arithmetic.atan2_of_zeros,
    ),
    Erratum(
        "jax-ml/jax#38609",
        "A float meets its own maximum, and is computed in another way for that",
        "compare subtract",
        algebra.compute_alike,
        fixed_in=NEVER,
    ),
    Erratum(
        "",
        "A narrow float is compared with its own maximum, and only one of them is rounded",
        "compare",
        only_on=CPU + GPUS,
        fixed_in=NEVER,
        options={"xla_allow_excess_precision": False},
        applies_to=algebra.compares_narrow_kin,
    ),
    Erratum(
        "openxla/xla#48160 openxla/xla#47370",
        "A sort's comparator has a reduction, an update or a loop (refused)",
        "sort",
        control.refuse_complex_comparator,
        only_on=CPU,
    ),
    Erratum(
        "",
        "A sort's comparator has a reduction, an update or a loop (refused)",
        "sort",
        control.refuse_complex_comparator,
        only_on=GPUS,
        fixed_in=NEVER,
    ),
    Erratum(
        "openxla/xla#47374",
        "A reducer has a side effect (refused)",
        "outfeed infeed send recv",
        control.refuse_effect_in_reducer,
        only_on=CPU + GPUS,
        fixed_in=NEVER,
    ),
    Erratum(
        "openxla/xla#46618 openxla/xla#47375",
        "A padded window, or a loop's only state, has a size from `set_dimension_size` (refused)",
        "reduce_window while",
        control.refuse_dynamic_size,
    ),
    Erratum(
        "openxla/xla#48714 jax-ml/jax#39103 jax-ml/jax#40412 tensorflow/tensorflow#116992",
        "YNNPACK takes a large reduction, and loses NaNs, miscounts or crashes",
        "reduce reduce_window dot dot_general",
        only_on=CPU,
        since=AFTER_CPU_PLUGIN,
        options={
            "xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT,"
            "LIBRARY_FUSION_TYPE_INDIVIDUAL_CONVOLUTION"
        },
    ),
    Erratum(
        "jax-ml/jax#39352",
        "`atan2` runs on 512-bit vectors",
        "atan2",
        only_on=CPU,
        since=AFTER_CPU_PLUGIN,
        options={"xla_cpu_prefer_vector_width": 256},
    ),
    Erratum(
        "",
        "A slice's start is known in advance, and needs clamping or passes through a barrier",
        _INDEXED,
        only_on=GPUS,
        fixed_in=NEVER,
        options={"xla_disable_hlo_passes": "dynamic-slice-annotator"},
    ),
)


def needed(stablehlo_version: str | None, target: str) -> list[Erratum]:
    """A compiler that reports no version gets every rewrite, and no option that it might lack."""
    version = tuple(map(int, (stablehlo_version or "0").split(".")))
    current = (each for each in ERRATA if each.since <= version < each.fixed_in)
    current = (each for each in current if stablehlo_version or not each.options)
    return [each for each in current if target in each.only_on or not each.only_on]


def apply(module: Module, stablehlo_version: str | None, target: str) -> dict[str, XlaOverride]:
    """Rewrites `module`, and returns the XLA options that it must be compiled with."""
    by_name = defaultdict(list)
    for op in mlir.walk(module):
        by_name[op.name.removeprefix("stablehlo.")].append(op)
    options: dict[str, XlaOverride] = {}
    for erratum in needed(stablehlo_version, target):
        named = (op for name in erratum.operations.split() for op in by_name[name])
        for op in filter(erratum.applies_to, named):
            options |= erratum.options
            if erratum.rewrite:
                with ir.InsertionPoint(op):
                    erratum.rewrite(op)
    return options
