// What `plan.py` writes. The two must agree on every struct and number here.
#pragma once

#include <cstdint>

enum Kind : int64_t { CONVOLUTION, DEPTHWISE, DENSE, MAX_POOL, AVERAGE_POOL, ADD, RESHAPE };
enum Place : int64_t { ABSENT, ARGUMENT, SCRATCH };
enum Element : int64_t { FLOAT32, UINT8, INT8, INT32 };
enum Fault : int64_t { PADDING, REJECTED, OVERFLOW, MEMORY, FAULT_COUNT };

using Arguments = uint8_t *const *;

struct TensorPlan {
    Place place;
    int64_t position;  // Which argument, or the offset in bytes.
    Element element;
    int64_t extents[4];  // Innermost first.
    int64_t zero;
    double scale;

    int64_t size() const { return extents[0] * extents[1] * extents[2] * extents[3]; }
};

// A constant argument or, if there is none, one value for every index.
struct Numbers {
    int64_t argument;
    double value;

    template <typename T> double at(Arguments arguments, int64_t index) const {
        return argument < 0 ? value : reinterpret_cast<const T *>(arguments[argument])[index];
    }
};

struct LayerPlan {
    TensorPlan input, other, output;  // `other` is the weights, or the second addend.
    Numbers bias, shift, divisors;
    Kind kind;
    int64_t size_y, size_x, stride_y, stride_x, dilation_y, dilation_x, top, left, bottom, right;
    int64_t counts_padding, may_use_winograd, has_relu;
    double ceiling, factor;
};

struct RegionPlan {
    int64_t layer_count, scratch_bytes;  // The layers follow.
};
