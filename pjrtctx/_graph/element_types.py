"""ONNX's numbers for element types."""

import numpy as np

from pjrtctx._types.dtypes import ELEMENT_TYPES

_NAMES = """
    - float32 uint8 int8 uint16 int16 int32 int64 - bool float16 float64 uint32 uint64 complex64
    complex128 bfloat16 float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz uint4 int4
    float4_e2m1fn float8_e8m0fnu uint2 int2
"""
_BY_NAME = {each.dtype.name: each.dtype for each in ELEMENT_TYPES}

# Strings and 6-bit floats are missing, because PJRT has no such arrays.
DTYPES = {number: _BY_NAME[name] for number, name in enumerate(_NAMES.split()) if name != "-"}
FLOAT32 = np.dtype(np.float32)
STRING = 8
