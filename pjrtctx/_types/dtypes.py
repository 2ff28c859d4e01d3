"""The element types that NumPy, ml-dtypes and PJRT share, and their names in each place."""

from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

DType = np.dtype[Any]
Array = np.ndarray[Any, DType]


class ElementType(NamedTuple):
    dtype: DType
    bits: int
    mlir: str
    pjrt: str
    dlpack_code: int | None  # none for the types that NumPy pads to a byte and XLA packs


ELEMENT_TYPES = tuple(
    ElementType(np.dtype(scalar), bits, mlir, pjrt, dlpack_code)
    for scalar, bits, mlir, pjrt, dlpack_code in (
        (np.bool_, 8, "i1", "PRED", 6),
        (ml_dtypes.int2, 2, "i2", "S2", None),
        (ml_dtypes.int4, 4, "i4", "S4", None),
        (np.int8, 8, "i8", "S8", 0),
        (np.int16, 16, "i16", "S16", 0),
        (np.int32, 32, "i32", "S32", 0),
        (np.int64, 64, "i64", "S64", 0),
        (ml_dtypes.uint2, 2, "ui2", "U2", None),
        (ml_dtypes.uint4, 4, "ui4", "U4", None),
        (np.uint8, 8, "ui8", "U8", 1),
        (np.uint16, 16, "ui16", "U16", 1),
        (np.uint32, 32, "ui32", "U32", 1),
        (np.uint64, 64, "ui64", "U64", 1),
        (ml_dtypes.float4_e2m1fn, 4, "f4E2M1FN", "F4E2M1FN", None),
        (ml_dtypes.float8_e3m4, 8, "f8E3M4", "F8E3M4", 7),
        (ml_dtypes.float8_e4m3, 8, "f8E4M3", "F8E4M3", 8),
        (ml_dtypes.float8_e4m3b11fnuz, 8, "f8E4M3B11FNUZ", "F8E4M3B11FNUZ", 9),
        (ml_dtypes.float8_e4m3fn, 8, "f8E4M3FN", "F8E4M3FN", 10),
        (ml_dtypes.float8_e4m3fnuz, 8, "f8E4M3FNUZ", "F8E4M3FNUZ", 11),
        (ml_dtypes.float8_e5m2, 8, "f8E5M2", "F8E5M2", 12),
        (ml_dtypes.float8_e5m2fnuz, 8, "f8E5M2FNUZ", "F8E5M2FNUZ", 13),
        (ml_dtypes.float8_e8m0fnu, 8, "f8E8M0FNU", "F8E8M0FNU", 14),
        (ml_dtypes.bfloat16, 16, "bf16", "BF16", 4),
        (np.float16, 16, "f16", "F16", 2),
        (np.float32, 32, "f32", "F32", 2),
        (np.float64, 64, "f64", "F64", 2),
        (np.complex64, 64, "complex<f32>", "C64", 5),
        (np.complex128, 128, "complex<f64>", "C128", 5),
    )
)

BY_DTYPE = {element.dtype: element for element in ELEMENT_TYPES}
BY_MLIR = {element.mlir: element for element in ELEMENT_TYPES}
