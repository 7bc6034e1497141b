"""Declares schemas for the operators that ONNX Runtime's quantisers and other tools write."""

from __future__ import annotations

from tensorkiln.frontend.onnx_core import defs
from tensorkiln.frontend.signatures import AttrType, Declared, Signature, declared_schema

DOMAIN = "com.microsoft"
BLOCKED_DOMAIN = "com.microsoft.nchwc"

_FLOATS, _BYTES = ("float", "double", "float16", "bfloat16"), ("uint8", "int8")
_CODES = (*_BYTES, "uint16", "int16", "uint4", "int4")
_FLOAT_CODES = ("float8e4m3fn", "float8e4m3fnuz", "float8e5m2", "float8e5m2fnuz", "float4e2m1")
_TYPES = {
    "T": _FLOATS,
    "M": _FLOATS,
    "F": ("float",),
    "A": _BYTES,
    "B": _BYTES,
    "C": _BYTES,
    "I": ("int32",),
    "K": ("int64",),
    "L": ("bool",),
    "Y": ("float", *_BYTES),
    "Q": _CODES,
    "D": (*_CODES, "int32"),
    "U": ("uint8",),
    "Z": ("uint8", *_FLOATS),
    "G": ("uint8", "uint4", "int4", *_FLOAT_CODES),
    "H": (*_FLOATS, *_BYTES, "float8e4m3fn"),
    "J": ("int32", "int64"),
    "N": ("float", "double", "int16", "int32", "int64"),
    "E": (*_FLOATS, *_BYTES, "bool", *(f"{u}int{n}" for u in ("", "u") for n in (16, 32, 64))),
}

_WINDOW: Declared = {"auto_pad": "NOTSET", "pads": AttrType.INTS, "strides": AttrType.INTS}
_POOL: Declared = {**_WINDOW, "kernel_shape!": AttrType.INTS, "ceil_mode": 0}
_DILATED_POOL: Declared = {**_POOL, "dilations": AttrType.INTS}
_CONV: Declared = {**_WINDOW, "kernel_shape": AttrType.INTS, "dilations": AttrType.INTS, "group": 1}
_FUSED_CONV: Signature = (
    "X:T W:T B:T? Z:T?",
    "Y:T",
    {**_CONV, "activation": AttrType.STRING, "activation_params": AttrType.FLOATS},
)
_PRODUCT: Declared = {"alpha": 1.0, "transA": 0, "transB": 0}
_BATCHED_PRODUCT: Declared = {**_PRODUCT, "transBatchA": 0, "transBatchB": 0}
_HEADS: Declared = {
    "num_heads!": AttrType.INT,
    "scale": 0.0,
    "mask_filter_value": -10000.0,
    "unidirectional": 0,
}
_SELF_ATTENTION: Declared = {**_HEADS, "do_rotary": 0, "past_present_share_buffer": 0}
_SKIP_RESULTS = "output:T mean:F? inv_std_var:F? input_skip_bias_sum:T?"
_GROUPS: Declared = {
    "activation!": AttrType.INT,
    "groups!": AttrType.INT,
    "channels_last": 1,
    "epsilon": 1e-5,
}
_UNARY = "X:A X_scale:F X_zero_point:A? Y_scale:F Y_zero_point:A?"
_BINARY = "A:A A_scale:F A_zero_point:A? B:A B_scale:F B_zero_point:A? C_scale:F C_zero_point:A?"

_FLOAT_OPERATORS: dict[str, Signature] = {
    "Attention": (
        "input:T weights:T bias:T? mask_index:I? past:T? attention_bias:T? past_sequence_length:I?",
        "output:T present:T?",
        {**_SELF_ATTENTION, "qkv_hidden_sizes": AttrType.INTS, "rotary_embedding_dim": 0},
    ),
    "BiasAdd": ("X:T bias:T skip:T", "Y:T", {}),
    "BiasGelu": ("A:T B:T", "C:T", {}),
    "BiasSoftmax": ("data:T bias:T", "output:T", {"axis": 1, "is_inner_broadcast!": AttrType.INT}),
    "BiasSplitGelu": ("X:T bias:T", "Y:T", {}),
    "EmbedLayerNormalization": (
        "input_ids:I segment_ids:I? word_embedding:T position_embedding:T segment_embedding:T? "
        "gamma:T beta:T mask:I? position_ids:I?",
        "output:T mask_index:I? embedding_sum:T?",
        {"epsilon": 1e-12, "mask_index_type": 1},
    ),
    "FastGelu": ("X:T bias:T?", "Y:T", {}),
    "FusedConv": _FUSED_CONV,
    "FusedGemm": (
        "A:T B:T C:T?",
        "Y:T",
        {
            **_PRODUCT,
            "beta": 1.0,
            "activation": AttrType.STRING,
            **{f"activation_{name}": AttrType.FLOAT for name in ("alpha", "beta", "gamma")},
        },
    ),
    "FusedMatMul": ("A:T B:T", "Y:T", _BATCHED_PRODUCT),
    "GatedAdd": ("X:T Y:T gate:T gate_weight:T?", "output:T", {}),
    "Gelu": ("X:T", "Y:T", {}),
    "GemmFastGelu": ("X:T W:T bias:T?", "Y:T", {}),
    "GroupNorm": ("X:T gamma:M beta:M", "Y:T", _GROUPS),
    "MultiHeadAttention": (
        "query:T key:T? value:T? bias:T? key_padding_mask:I? attention_bias:T? past_key:T? "
        "past_value:T? past_sequence_length:I? cache_indirection:I?",
        "output:T present_key:T? present_value:T? qk:T?",
        _HEADS,
    ),
    "NhwcConv": ("X:T W:T B:T?", "Y:T", _CONV),
    "NhwcFusedConv": _FUSED_CONV,
    "QuickGelu": ("X:T", "Y:T", {"alpha": 1.702}),
    "ScaledSiLU": ("X:T scale:M?", "Y:T", {"alpha": 1.0}),
    "SkipGroupNorm": ("X:T gamma:M beta:M skip:T bias:T?", "Y:T S:T?", _GROUPS),
    "SkipLayerNormalization": (
        "input:T skip:T gamma:T beta:T? bias:T?",
        _SKIP_RESULTS,
        {"epsilon": 1e-12},
    ),
    "SkipSimplifiedLayerNormalization": (
        "input:T skip:T gamma:T bias:T?",
        _SKIP_RESULTS,
        {"epsilon": 1e-12},
    ),
    "TransposeMatMul": ("A:T B:T", "Y:T", _PRODUCT),
}
_QUANTISED_OPERATORS: dict[str, Signature] = {
    "DequantizeLinear": ("x:D x_scale:T x_zero_point:D?", "y:T", {"axis": 1}),
    "DynamicQuantizeLSTM": (
        "X:F W:B R:B B:F? sequence_lens:I? initial_h:F? initial_c:F? P:F? "
        "W_scale:F W_zero_point:B R_scale:F R_zero_point:B",
        "Y:F? Y_h:F? Y_c:F?",
        {
            "activations": AttrType.STRINGS,
            "activation_alpha": AttrType.FLOATS,
            "activation_beta": AttrType.FLOATS,
            "clip": AttrType.FLOAT,
            "direction": "forward",
            "hidden_size": AttrType.INT,
            "input_forget": 0,
        },
    ),
    "DynamicQuantizeMatMul": ("A:F B:B b_scale:F b_zero_point:B? bias:F?", "Y:F", {}),
    "MatMulIntegerToFloat": (
        "A:A B:B a_scale:T b_scale:T a_zero_point:A? b_zero_point:B? bias:T?",
        "Y:T",
        {},
    ),
    "NhwcMaxPool": ("x:A", "y:A", _DILATED_POOL),
    "QAttention": (
        "input:A weight:B bias:T input_scale:T weight_scale:T mask_index:I? input_zero_point:A? "
        "weight_zero_point:B? past:T?",
        "output:T present:T?",
        _SELF_ATTENTION,
    ),
    "QEmbedLayerNormalization": (
        "input_ids:I segment_ids:I? word_embedding:B position_embedding:B segment_embedding:B? "
        "gamma:B beta:B mask:I? word_embedding_scale:F position_embedding_scale:F "
        "segment_embedding_scale:F? gamma_scale:F beta_scale:F word_embedding_zero_point:B "
        "position_embedding_zero_point:B segment_embedding_zero_point:B? gamma_zero_point:B "
        "beta_zero_point:B",
        "layernorm_out:F mask_index_out:I",
        {"epsilon": 1e-12},
    ),
    "QGemm": (
        "A:A a_scale:F a_zero_point:A B:B b_scale:F b_zero_point:B C:I? y_scale:F? y_zero_point:C?",
        "Y:Y",
        _PRODUCT,
    ),
    "QLinearAdd": (_BINARY, "C:A", {}),
    "QLinearAveragePool": (_UNARY, "Y:A", {**_POOL, "count_include_pad": 0, "channels_last": 0}),
    "QLinearConcat": ("Y_scale:F Y_zero_point:A inputs:Y*", "Y:A", {"axis!": AttrType.INT}),
    "QLinearConv": (
        "x:A x_scale:F x_zero_point:A w:B w_scale:F w_zero_point:B y_scale:F y_zero_point:C B:I?",
        "y:C",
        {**_CONV, "channels_last": 0},
    ),
    "QLinearGlobalAveragePool": (_UNARY, "Y:A", {"channels_last": 0}),
    "QLinearLeakyRelu": (_UNARY, "Y:A", {"alpha": 0.01}),
    "QLinearMul": (_BINARY, "C:A", {}),
    "QLinearReduceMean": (_UNARY, "Y:A", {"axes!": AttrType.INTS, "keepdims!": AttrType.INT}),
    "QLinearSigmoid": (_UNARY, "Y:A", {}),
    "QLinearSoftmax": (_UNARY, "Y:A", {"axis": -1, "opset!": AttrType.INT}),
    "QLinearWhere": (
        "condition:L X:A x_scale:F x_zero_point:A Y:A y_scale:F y_zero_point:A "
        "z_scale:F z_zero_point:A",
        "Z:A",
        {},
    ),
    "QuantizeLinear": ("x:T y_scale:T y_zero_point:Q?", "y:Q", {"axis": 1}),
}
_DECODER_OPERATORS: dict[str, Signature] = {
    "GatherBlockQuantized": (
        "data:G indices:J scales:T zero_points:G?",
        "output:T",
        {"bits": 4, "block_size": 128, "gather_axis": 0, "quantize_axis": 1},
    ),
    "GroupQueryAttention": (
        "query:T key:T? value:T? past_key:H? past_value:H? seqlens_k:I total_sequence_length:I "
        "cos_cache:T? sin_cache:T? position_ids:K? attention_bias:T? head_sink:T? k_scale:F? "
        "v_scale:F? q_norm_weight:T? k_norm_weight:T? query_seqlens:I?",
        "output:T present_key:H? present_value:H? output_qk:T?",
        {
            "num_heads!": AttrType.INT,
            "kv_num_heads!": AttrType.INT,
            "scale": 0.0,
            "softcap": 0.0,
            "causal": 1,
            "local_window_size": -1,
            "sliding_window_cache": 0,
            "do_rotary": 0,
            "rotary_interleaved": 0,
            "smooth_softmax": 0,
            "qk_output": 0,
            "qk_norm_epsilon": 1e-6,
            "q_norm_epsilon": AttrType.FLOAT,
            "k_norm_epsilon": AttrType.FLOAT,
            "k_quant_type": "NONE",
            "v_quant_type": "NONE",
            "kv_cache_bit_width": 0,
        },
    ),
    "MatMulNBits": (
        "A:T B:U scales:T zero_points:Z? g_idx:I? bias:T?",
        "Y:T",
        {
            "K!": AttrType.INT,
            "N!": AttrType.INT,
            "block_size!": AttrType.INT,
            "bits": 4,
            "accuracy_level": 0,
            "weight_prepacked": 0,
        },
    ),
    "RotaryEmbedding": (
        "input:T position_ids:K cos_cache:T sin_cache:T",
        "output:T",
        {
            "interleaved": 0,
            "num_heads": 0,
            "rotary_embedding_dim": 0,
            "is_packed_batching": 0,
            "scale": 1.0,
        },
    ),
}
_FORERUNNERS: dict[str, Signature] = {
    "ExpandDims": ("X:E axis:I", "Y:E", {}),
    "GatherND": ("data:E indices:J", "output:E", {}),
    "GridSample": (
        "X:T Grid:T",
        "Y:T",
        {"align_corners": 0, "mode": "bilinear", "padding_mode": "zeros"},
    ),
    "Range": ("start:N limit:N delta:N?", "Y:N", {}),
    "Trilu": ("X:E k:K?", "Y:E", {"upper": 1}),
}
_BLOCKED_OPERATORS: dict[str, Signature] = {
    "AveragePool": ("X:F", "Y:F", {**_DILATED_POOL, "count_include_pad": 0}),
    "Conv": ("X:F W:F B:F? Sum:F?", "Y:F", _FUSED_CONV[2]),
    "GlobalAveragePool": ("X:F", "Y:F", {}),
    "GlobalMaxPool": ("X:F", "Y:F", {}),
    "MaxPool": ("X:F", "Y:F", {**_DILATED_POOL, "storage_order": 0}),
    "ReorderInput": ("X:F", "Y:F", {"channels_last": 0}),
    "ReorderOutput": ("X:F", "Y:F", {"channels!": AttrType.INT, "channels_last": 0}),
    "Upsample": (
        "X:F",
        "Y:F",
        {
            "scales!": AttrType.INTS,
            "mode": "nearest",
            "coordinate_transformation_mode": "asymmetric",
        },
    ),
}
SIGNATURES = {
    DOMAIN: _FLOAT_OPERATORS | _QUANTISED_OPERATORS | _DECODER_OPERATORS | _FORERUNNERS,
    BLOCKED_DOMAIN: _BLOCKED_OPERATORS,
}
"""By domain, then by operator."""


def microsoft_schema(domain: str, op_type: str) -> defs.OpSchema | None:
    if op_type not in SIGNATURES[domain]:
        return None
    return declared_schema(domain, op_type, SIGNATURES[domain][op_type], _TYPES)
