"""Holds the constants of oneDNN 3's C interface that we use, by their names in `dnnl_types.h`."""

CPU = 1
STREAM_IN_ORDER = 1
F32 = 3
FORMAT_ANY = 1
CHANNEL_BLOCKED = {
    3: {4: 60, 8: 69, 16: 56, 32: 59},
    4: {4: 84, 8: 102, 16: 78, 32: 83},
    5: {4: 128, 8: 142, 16: 121, 32: 127},
}
"""The tags from `aBc4b` to `aBcde32b`, by rank and block."""
MEMORY_ALLOCATE = -1

FORWARD_INFERENCE = 96
SCRATCHPAD_MODE_USER = 1
FPMATH_MODE_STRICT = 0

CONVOLUTION_DIRECT = 1
POOLING_MAX, POOLING_AVG_INCLUDE_PADDING = 0x1FF, 0x2FF
ELTWISE_RELU, ELTWISE_ELU, ELTWISE_LINEAR, ELTWISE_CLIP = 32, 34, 38, 46
BINARY = {"add": 0x1FFF0, "mul": 0x1FFF1, "div": 0x1FFF4, "sub": 0x1FFF5}

QUERY_EXEC_ARG_MD = 255
ARG_SRC, ARG_SRC_1, ARG_DST, ARG_WEIGHTS, ARG_BIAS, ARG_SCRATCHPAD = 1, 2, 17, 33, 41, 80
OLD_POST_OP_BASE, NEW_POST_OP_BASE = 16384, 32768
"""`DNNL_ARG_ATTR_MULTIPLE_POST_OP_BASE`, which changed between two releases of one soname."""

OUT_OF_MEMORY = 1
ERRORS = {OUT_OF_MEMORY: "there is no memory", 3: "this build of oneDNN has no such primitive"}
