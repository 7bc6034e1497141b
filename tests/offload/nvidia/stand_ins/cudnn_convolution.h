// Reads a convolution from an operation graph, and computes it as cuDNN's manual defines it.
#pragma once

#include <algorithm>

#include "cudnn_descriptors.h"
#include "device.h"

namespace {

using Indices = std::vector<int64_t>;

Element element_of(int type) {
  return type == CUDNN_DATA_FLOAT  ? Element::float32
         : type == CUDNN_DATA_HALF ? Element::float16
                                   : Element::bfloat16;
}

// Steps through the axes from `first` on in row-major order. It is false after the last place.
bool advance(Indices &place, const Indices &shape, size_t first = 0) {
  for (size_t axis = place.size(); axis-- > first; place[axis] = 0)
    if (++place[axis] < shape[axis]) return true;
  return false;
}

struct Tensor {
  int type;
  int64_t id, alignment;
  Indices shape, strides;
  bool is_virtual;
  void *address = nullptr;

  explicit Tensor(const Descriptor &d)
      : type(d.one(CUDNN_ATTR_TENSOR_DATA_TYPE)),
        id(d.one<int64_t>(CUDNN_ATTR_TENSOR_UNIQUE_ID)),
        alignment(d.one<int64_t>(CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT)),
        shape(d.all(CUDNN_ATTR_TENSOR_DIMENSIONS)),
        strides(d.all(CUDNN_ATTR_TENSOR_STRIDES)),
        is_virtual(d.has(CUDNN_ATTR_TENSOR_IS_VIRTUAL) && d.one<char>(CUDNN_ATTR_TENSOR_IS_VIRTUAL)) {}

  // An axis of one element broadcasts.
  int64_t at(const Indices &place) const {
    int64_t offset = 0;
    for (size_t a = 0; a < shape.size(); ++a) offset += std::min(place[a], shape[a] - 1) * strides[a];
    return offset;
  }

  Elements elements() const { return Elements(address, element_of(type), at(shape) + 1); }
};

struct Convolution {
  std::vector<Tensor> tensors;  // The image, the filters, each addend, and the result.
  Indices before, after, dilations, strides;
  float alpha, beta;
  const char *fault = nullptr;        // Why the graph is malformed.
  const char *unsupported = nullptr;  // Why no engine takes it.

  explicit Convolution(const Descriptor &graph) {
    const auto &operations = graph.parts.at(CUDNN_ATTR_OPERATIONGRAPH_OPS);
    const Descriptor &first = operations.at(0);
    const Descriptor &window = first.part(CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_CONV_DESC);
    before = window.all(CUDNN_ATTR_CONVOLUTION_PRE_PADDINGS);
    after = window.all(CUDNN_ATTR_CONVOLUTION_POST_PADDINGS);
    dilations = window.all(CUDNN_ATTR_CONVOLUTION_DILATIONS);
    strides = window.all(CUDNN_ATTR_CONVOLUTION_FILTER_STRIDES);
    alpha = first.one<float>(CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_ALPHA);
    beta = first.one<float>(CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_BETA);
    tensors.emplace_back(first.part(CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_X));
    tensors.emplace_back(first.part(CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_W));
    Tensor result(first.part(CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_Y));
    check_shapes(window.one<int64_t>(CUDNN_ATTR_CONVOLUTION_SPATIAL_DIMS), result.shape);
    if (window.one(CUDNN_ATTR_CONVOLUTION_CONV_MODE) != CUDNN_CROSS_CORRELATION ||
        window.one(CUDNN_ATTR_CONVOLUTION_COMP_TYPE) != CUDNN_DATA_FLOAT)
      unsupported = "only correlation with float32 sums is stood in for";
    for (size_t n = 1; n < operations.size(); ++n) {
      const Descriptor &add = operations[n];
      Tensor next(add.part(CUDNN_ATTR_OPERATION_POINTWISE_YDESC));
      if (Tensor(add.part(CUDNN_ATTR_OPERATION_POINTWISE_XDESC)).id != result.id ||
          !result.is_virtual || next.shape != result.shape)
        fault = "the operations are not a chain through virtual tensors";
      const Descriptor &mode = add.part(CUDNN_ATTR_OPERATION_POINTWISE_PW_DESCRIPTOR);
      if (mode.one(CUDNN_ATTR_POINTWISE_MODE) != CUDNN_POINTWISE_ADD) unsupported = "it only adds";
      tensors.emplace_back(add.part(CUDNN_ATTR_OPERATION_POINTWISE_BDESC));
      result = next;
    }
    tensors.push_back(result);
    if (!fault) check_support();
  }

  void check_shapes(size_t axes, const Indices &y) {
    const Indices &x = tensors[0].shape, &w = tensors[1].shape;
    for (size_t size : {x.size() - 2, w.size() - 2, y.size() - 2, before.size(), after.size(),
                        dilations.size(), strides.size()})
      if (size != axes || axes < 2 || axes > 3) fault = "it convolves over two axes or three";
    if (fault) return;
    if (x[1] % w[1] || w[0] % (x[1] / w[1]) || y[0] != x[0] || y[1] != w[0])
      fault = "the channels do not agree";
    for (size_t a = 0; a < axes; ++a) {
      int64_t span = (w[a + 2] - 1) * dilations[a] + 1;
      if (before[a] < 0 || after[a] < 0 ||
          y[a + 2] != (x[a + 2] + before[a] + after[a] - span) / strides[a] + 1)
        fault = "the result's size does not follow from the window";
    }
  }

  // These are the limits of cuDNN 9.20's precompiled engines, by its own heuristics.
  void check_support() {
    const Tensor &y = tensors.back();
    Indices channels(y.shape.size(), 1);
    channels[1] = y.shape[1];
    size_t addends = tensors.size() - 3;
    if (addends > 2 || (addends && tensors[1 + addends].shape != channels) ||
        (addends == 2 && (tensors[2].shape != y.shape || tensors[2].strides != y.strides)))
      unsupported = "it adds a bias, perhaps after a tensor that lies as the result does";
    for (const Tensor &each : tensors)
      if (each.type != y.type || each.is_virtual) unsupported = "its tensors have several types";
  }

  // The factors are first rounded to so many bits after the point.
  void compute(int bits) const {
    const Tensor &x = tensors[0], &w = tensors[1], &y = tensors.back();
    std::vector<Elements> memory;
    for (const Tensor &each : tensors)
      if (!memory.emplace_back(each.elements())) return;
    int64_t filters_in_group = w.shape[0] / (x.shape[1] / w.shape[1]);
    Indices out(y.shape.size()), in(out), tap(out);
    do {
      float sum = 0;
      in[0] = out[0], tap[0] = out[1];
      do {
        bool is_inside = true;
        in[1] = out[1] / filters_in_group * w.shape[1] + tap[1];
        for (size_t a = 2; a < in.size(); ++a) {
          in[a] = out[a] * strides[a - 2] + tap[a] * dilations[a - 2] - before[a - 2];
          is_inside &= 0 <= in[a] && in[a] < x.shape[a];
        }
        float value = is_inside ? memory[0][x.at(in)] : 0;
        sum += with_fraction_bits(value, bits) * with_fraction_bits(memory[1][w.at(tap)], bits);
      } while (advance(tap, w.shape, 1));
      sum = alpha * sum + (beta ? beta * memory.back()[y.at(out)] : 0);
      for (size_t n = 2; n + 1 < tensors.size(); ++n) sum += memory[n][tensors[n].at(out)];
      memory.back().store(y.at(out), sum);
    } while (advance(out, y.shape));
  }
};

}  // namespace
