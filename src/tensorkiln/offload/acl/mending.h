// Plain loops for the rare values that the library gets wrong.
#pragma once

#include <arm_neon.h>

#include <algorithm>
#include <cfloat>
#include <cmath>

#include "plan.h"

// The part of the input that a pooling window sees, at a position of the whole batch's result.
struct Patch {
    Patch(const LayerPlan &p, int64_t position) : extents(p.input.extents) {
        const int64_t width = p.output.extents[1], height = p.output.extents[2];
        const int64_t y = position / width % height * p.stride_y - p.top;
        const int64_t x = position % width * p.stride_x - p.left;
        const int64_t first_row = position / width / height * extents[2];
        top = first_row + std::max<int64_t>(y, 0);
        bottom = first_row + std::min(y + p.size_y, extents[2]);
        left = std::max<int64_t>(x, 0);
        right = std::min(x + p.size_x, extents[1]);
    }

    int64_t size() const { return (bottom - top) * (right - left); }

    template <typename Visit> void each_index(int64_t channel, Visit visit) const {
        for (int64_t row = top; row < bottom; ++row)
            for (int64_t column = left; column < right; ++column)
                visit((row * extents[1] + column) * extents[0] + channel);
    }

    const int64_t *extents;
    int64_t top, bottom, left, right;
};

// The library divides by the elements that a window sees. Where the model divides by another
// number, as `ceil_mode` with `count_include_pad` does at the edges, this computes the position.
template <typename T>
void mend_averages(const LayerPlan &p, Arguments arguments, const T *input, T *output) {
    const int64_t *n = p.output.extents;
    for (int64_t position = 0; position < n[1] * n[2] * n[3]; ++position) {
        const Patch patch(p, position);
        const double divisor = p.divisors.at<float>(arguments, position % (n[1] * n[2]));
        if (divisor == patch.size()) continue;
        for (int64_t channel = 0; channel < n[0]; ++channel) {
            double sum = 0;
            patch.each_index(channel, [&](int64_t at) { sum += input[at] - p.input.zero; });
            double mean = sum * p.input.scale / divisor / p.output.scale;
            if (p.output.element == UINT8)
                mean = std::fmin(std::fmax(std::nearbyint(mean) + p.output.zero, 0), 255);
            output[position * n[0] + channel] = T(mean);
        }
    }
}

// The library starts a maximum from the lowest finite float, so it never gives minus infinity.
inline void mend_maxima(const LayerPlan &p, const float *input, float *output) {
    const int64_t channels = p.output.extents[0];
    for (int64_t index = 0, size = p.output.size(); index < size; ++index) {
        if (output[index] != -FLT_MAX) continue;
        output[index] = -INFINITY;
        Patch(p, index / channels).each_index(index % channels, [&](int64_t at) {
            output[index] = std::max(output[index], input[at]);
        });
    }
}

// Zero times a number is zero, and times a NaN or an infinity is NaN.
inline bool are_finite(const float *values, int64_t count) {
    const float32x4_t zero = vdupq_n_f32(0);
    float32x4_t even = zero, odd = zero;
    int64_t at = 0;
    for (; at + 8 <= count; at += 8) {
        even = vfmaq_f32(even, vld1q_f32(values + at), zero);
        odd = vfmaq_f32(odd, vld1q_f32(values + at + 4), zero);
    }
    float total = vaddvq_f32(vaddq_f32(even, odd));
    for (; at < count; ++at) total += values[at] * 0;
    return total == 0;
}

// The library clamps its sums, with or without a ReLU, in a way that can turn NaN into 0 or minus
// infinity. This takes its place in a convolution or a dense layer that is given such values.
inline void multiply_plainly(const LayerPlan &p, Arguments arguments, const float *input,
                             float *output) {
    const float *weights = reinterpret_cast<const float *>(arguments[p.other.position]);
    const int64_t *in = p.input.extents, *out = p.output.extents;
    const int64_t depth = p.kind == DEPTHWISE ? 1 : in[0], taps = p.size_y * p.size_x;
    const int64_t step = p.kind == DENSE ? out[0] : 1;
    for (int64_t index = 0, size = p.output.size(); index < size; ++index) {
        const int64_t filter = index % out[0], position = index / out[0];
        const int64_t image = position / out[1] / out[2];
        const int64_t channel = p.kind == DEPTHWISE ? filter / (out[0] / in[0]) : 0;
        const float *weight = weights + filter * (p.kind == DENSE ? 1 : taps * depth);
        double sum = p.shift.at<float>(arguments, filter);
        for (int64_t tap = 0; tap < taps; ++tap) {
            const int64_t y =
                position / out[1] % out[2] * p.stride_y + tap / p.size_x * p.dilation_y - p.top;
            const int64_t x =
                position % out[1] * p.stride_x + tap % p.size_x * p.dilation_x - p.left;
            const bool is_inside = y >= 0 && y < in[2] && x >= 0 && x < in[1];
            const int64_t first = ((image * in[2] + y) * in[1] + x) * in[0] + channel;
            for (int64_t k = 0; k < depth; ++k, weight += step)
                sum += (is_inside ? input[first + k] : 0) * *weight;
        }
        output[index] = p.has_relu && sum < 0 ? 0 : sum > p.ceiling ? p.ceiling : sum;
    }
}
