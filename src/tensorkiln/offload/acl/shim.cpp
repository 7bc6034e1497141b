// Runs a region of layers with Arm Compute Library, behind a C interface that never throws.

#include <arm_compute/runtime/NEON/functions/NEArithmeticAddition.h>
#include <arm_compute/runtime/NEON/functions/NEConvolutionLayer.h>
#include <arm_compute/runtime/NEON/functions/NEDepthwiseConvolutionLayer.h>
#include <arm_compute/runtime/NEON/functions/NEFullyConnectedLayer.h>
#include <arm_compute/runtime/NEON/functions/NEGEMMConvolutionLayer.h>
#include <arm_compute/runtime/NEON/functions/NEPoolingLayer.h>
#include <arm_compute/runtime/NEON/functions/NEReshapeLayer.h>
#include <arm_compute/runtime/Scheduler.h>
#include <arm_compute/runtime/Tensor.h>
#include <pthread.h>

#include <cmath>
#include <cstdint>
#include <cstring>
#include <memory>
#include <mutex>
#include <new>
#include <vector>

#include "mending.h"
#include "plan.h"

#define EXPORTED __attribute__((visibility("default")))

namespace acl = arm_compute;

// The library has one scheduler for the process, which serves one caller at a time. As the static
// of an exported inline function, this lock is one object even among several copies of the shim.
EXPORTED inline std::mutex &tk_acl_lock() {
    static std::mutex lock;
    // A child has none of its parent's workers, and would wait for them forever. They are ended
    // before a fork, and the next run starts them again.
    static const int watching = pthread_atfork(
        [] {
            lock.lock();
            acl::Scheduler::get().set_num_threads(1);
        },
        [] { lock.unlock(); }, [] { lock.unlock(); });
    (void)watching;
    return lock;
}

namespace {

constexpr int64_t VECTOR_BYTES = 16, SPARE_BYTES = 64;

void require(const acl::Status &status) {
    if (!status) throw REJECTED;
}

float *floats(uint8_t *bytes) { return reinterpret_cast<float *>(bytes); }

void use_threads(int64_t threads) {
    acl::IScheduler &scheduler = acl::Scheduler::get();
    if (scheduler.num_threads() != threads) scheduler.set_num_threads(threads);
}

// A tensor of the library's, which stands for a dense buffer of ours.
class Operand {
  public:
    explicit Operand(const TensorPlan &plan) : plan_(plan) {
        if (plan.place == ABSENT) return;
        // The library wants weights in the type of the input, so signed ones are moved up by 128.
        const acl::DataType types[] = {acl::DataType::F32, acl::DataType::QASYMM8,
                                       acl::DataType::QASYMM8, acl::DataType::S32};
        const int64_t *n = plan.extents, zero = plan.zero + (plan.element == INT8 ? 128 : 0);
        acl::TensorInfo described(acl::TensorShape(n[0], n[1], n[2], n[3]), 1, types[plan.element]);
        described.set_data_layout(acl::DataLayout::NHWC);
        if (described.data_type() == acl::DataType::QASYMM8)
            described.set_quantization_info(acl::QuantizationInfo(plan.scale, zero));
        tensor_.allocator()->init(described);
    }

    acl::Tensor *tensor() { return &tensor_; }
    acl::ITensorInfo *info() { return tensor_.info(); }
    bool is_padded() const { return !tensor_.info()->padding().empty(); }

    void allocate_copy() {
        copy_.resize(tensor_.info()->total_size() + SPARE_BYTES);
        require(tensor_.allocator()->import_memory(copy_.data()));
    }

    void free_copy() {
        tensor_.allocator()->free();
        std::vector<uint8_t>().swap(copy_);
    }

    uint8_t *dense(Arguments arguments, uint8_t *scratch) const {
        return plan_.place == ARGUMENT ? arguments[plan_.position] : scratch + plan_.position;
    }

    void attach(uint8_t *dense) {
        if (copy_.empty()) require(tensor_.allocator()->import_memory(dense));
    }

    void read_from(uint8_t *dense) {
        attach(dense);
        each_row([&](uint8_t *row, size_t number, size_t bytes) {
            std::memcpy(row, dense + number * bytes, bytes);
        });
    }

    void write_to(uint8_t *dense) {
        each_row([&](uint8_t *row, size_t number, size_t bytes) {
            std::memcpy(dense + number * bytes, row, bytes);
        });
    }

    // `dense` may have the innermost dimension outermost.
    template <typename T> void read_weights(const uint8_t *dense, bool is_transposed) {
        const int64_t *n = plan_.extents;
        const size_t step = is_transposed ? n[1] * n[2] * n[3] : 1;
        const size_t row_step = is_transposed ? 1 : n[0];
        const T sign = plan_.element == INT8 ? 0x80 : 0;
        each_row([&](uint8_t *row, size_t number, size_t) {
            const T *from = reinterpret_cast<const T *>(dense) + number * row_step;
            T *to = reinterpret_cast<T *>(row);
            for (int64_t i = 0; i < n[0]; ++i) to[i] = from[i * step] ^ sign;
        });
    }

  private:
    // Of the copy, if there is one.
    template <typename Visit> void each_row(Visit visit) {
        if (copy_.empty()) return;
        const int64_t *n = plan_.extents;
        const size_t bytes = n[0] * tensor_.info()->element_size();
        size_t number = 0;
        const size_t step = tensor_.info()->strides_in_bytes()[1];
        for (int image = 0; image < n[3]; ++image)
            for (int y = 0; y < n[2]; ++y) {
                uint8_t *line = tensor_.ptr_to_element(acl::Coordinates(0, 0, y, image));
                for (int x = 0; x < n[1]; ++x) visit(line + x * step, number++, bytes);
            }
    }

    const TensorPlan plan_;
    acl::Tensor tensor_;
    std::vector<uint8_t> copy_;
};

class Layer {
  public:
    Layer(const LayerPlan &plan, Arguments arguments)
        : plan_(plan), input_(plan.input), other_(plan.other), output_(plan.output),
          bias_({ARGUMENT, 0, is_float() ? FLOAT32 : INT32, {plan.output.extents[0], 1, 1, 1}}) {
        configure();
        check_padding(input_);
        check_padding(output_);
        if (plan.kind == ADD) check_padding(other_);
        if (reads_past_input()) input_.allocate_copy();
        if (has_weights()) read_constants(arguments);
    }

    void run(Arguments arguments, uint8_t *scratch) {
        uint8_t *input = input_.dense(arguments, scratch);
        uint8_t *output = output_.dense(arguments, scratch);
        if (is_float() && has_weights()) {
            if (!constants_are_finite_ || !are_finite(floats(input), plan_.input.size()))
                return multiply_plainly(plan_, arguments, floats(input), floats(output));
        }
        input_.read_from(input);
        if (plan_.kind == ADD) other_.read_from(other_.dense(arguments, scratch));
        output_.attach(output);
        function_->run();  // The first run packs the weights.
        output_.write_to(output);
        if (has_weights() && !other_.tensor()->is_used()) other_.free_copy();
        if (is_float())
            finish(arguments, floats(input), floats(output));
        else if (plan_.divisors.argument >= 0)
            mend_averages(plan_, arguments, input, output);
    }

  private:
    void finish(Arguments arguments, const float *input, float *output) const {
        if (plan_.divisors.argument >= 0) mend_averages(plan_, arguments, input, output);
        if (plan_.kind == MAX_POOL) mend_maxima(plan_, input, output);
    }

    bool is_float() const { return plan_.input.element == FLOAT32; }
    bool is_convolution() const { return plan_.kind == CONVOLUTION || plan_.kind == DEPTHWISE; }
    bool has_weights() const { return is_convolution() || plan_.kind == DENSE; }

    // Some convolutions read their channels by whole vectors, and ask for no padding.
    bool reads_past_input() const {
        return is_convolution() && plan_.input.extents[0] * (is_float() ? 4 : 1) % VECTOR_BYTES;
    }

    // Given a dense buffer for a padded tensor, the library reports success and computes nonsense.
    void check_padding(Operand &operand) {
        if (!operand.is_padded()) return;
        if (!is_convolution()) throw PADDING;
        operand.allocate_copy();  // Some convolutions keep their border in the tensor.
    }

    void read_constants(Arguments arguments) {
        const uint8_t *weights = arguments[plan_.other.position];
        other_.allocate_copy();
        bias_.allocate_copy();
        if (is_float()) {
            other_.read_weights<uint32_t>(weights, plan_.kind != CONVOLUTION);
            constants_are_finite_ =
                are_finite(reinterpret_cast<const float *>(weights), plan_.other.size());
        } else {
            other_.read_weights<uint8_t>(weights, plan_.kind != CONVOLUTION);
        }

        const int64_t channels = plan_.output.extents[0];
        const double most_sum = 255.0 * 255 * plan_.other.size() / channels;
        uint8_t *bias = bias_.tensor()->ptr_to_element(acl::Coordinates(0));
        for (int64_t channel = 0; channel < channels; ++channel) {
            const double shift = plan_.shift.at<float>(arguments, channel);
            if (is_float()) {
                floats(bias)[channel] = shift;
                constants_are_finite_ &= std::isfinite(shift);
                continue;
            }
            const double steps =
                plan_.bias.at<int32_t>(arguments, channel) + std::nearbyint(shift / plan_.factor);
            if (!(std::fabs(steps) + most_sum <= INT32_MAX)) throw OVERFLOW;
            reinterpret_cast<int32_t *>(bias)[channel] = steps;
        }
    }

    // A release build of the library checks nothing in `configure`, so `validate` comes first.
    template <typename Function, typename... Options> void weighted(const Options &...options) {
        require(Function::validate(input_.info(), other_.info(), bias_.info(), output_.info(),
                                   options...));
        make<Function>().configure(input_.tensor(), other_.tensor(), bias_.tensor(),
                                   output_.tensor(), options...);
    }

    template <typename Function, typename... Options> void unary(const Options &...options) {
        require(Function::validate(input_.info(), output_.info(), options...));
        make<Function>().configure(input_.tensor(), output_.tensor(), options...);
    }

    template <typename Function> Function &make() {
        function_ = std::make_unique<Function>();
        return static_cast<Function &>(*function_);
    }

    acl::ActivationLayerInfo activation() const {
        using Function = acl::ActivationLayerInfo::ActivationFunction;
        if (!plan_.has_relu) return {};
        if (std::isfinite(plan_.ceiling)) return {Function::BOUNDED_RELU, float(plan_.ceiling)};
        return {Function::RELU};
    }

    void configure() {
        const LayerPlan &p = plan_;
        const acl::PadStrideInfo steps(p.stride_x, p.stride_y, p.left, p.right, p.top, p.bottom,
                                       acl::DimensionRoundingType::FLOOR);
        const acl::Size2D dilation(p.dilation_x, p.dilation_y);
        switch (p.kind) {
        case CONVOLUTION: {
            // Of the library's other methods, FFT would spread a NaN over the whole image. Its
            // Winograd knows only a whole border or none.
            const bool is_even = p.size_x == 3 && p.size_y == 3 && p.top <= 1 && p.left == p.top &&
                                 p.bottom == p.top && p.right == p.top;
            const acl::WeightsInfo plain;
            const acl::ConvolutionMethod method = acl::NEConvolutionLayer::get_convolution_method(
                input_.info(), other_.info(), output_.info(), steps, plain, dilation, activation());
            if (p.may_use_winograd && is_even && method == acl::ConvolutionMethod::WINOGRAD)
                return weighted<acl::NEConvolutionLayer>(steps, plain, dilation, activation());
            return weighted<acl::NEGEMMConvolutionLayer>(steps, plain, dilation, activation());
        }
        case DEPTHWISE: {
            const unsigned multiplier = p.output.extents[0] / p.input.extents[0];
            return weighted<acl::NEDepthwiseConvolutionLayer>(steps, multiplier, activation(),
                                                              dilation);
        }
        case DENSE: {
            acl::FullyConnectedLayerInfo options;
            options.activation_info = activation();
            return weighted<acl::NEFullyConnectedLayer>(options);
        }
        case MAX_POOL:
        case AVERAGE_POOL:
            return unary<acl::NEPoolingLayer>(acl::PoolingLayerInfo(
                p.kind == MAX_POOL ? acl::PoolingType::MAX : acl::PoolingType::AVG,
                acl::Size2D(p.size_x, p.size_y), acl::DataLayout::NHWC, steps, !p.counts_padding));
        case ADD: {
            const auto policy = acl::ConvertPolicy::SATURATE;
            require(acl::NEArithmeticAddition::validate(input_.info(), other_.info(),
                                                        output_.info(), policy));
            return make<acl::NEArithmeticAddition>().configure(input_.tensor(), other_.tensor(),
                                                               output_.tensor(), policy);
        }
        case RESHAPE:
            return unary<acl::NEReshapeLayer>();
        }
        throw REJECTED;
    }

    const LayerPlan plan_;
    Operand input_, other_, output_, bias_;
    std::unique_ptr<acl::IFunction> function_;
    bool constants_are_finite_ = true;
};

struct Region {
    std::vector<uint8_t> scratch;
    std::vector<std::unique_ptr<Layer>> layers;
};

// Runs `action` alone in the library. It counts the layers that it has done, for the status.
template <typename Action> int64_t guarded(Action action) noexcept {
    int64_t layer = 0;
    Fault fault = REJECTED;
    try {
        const std::lock_guard<std::mutex> held(tk_acl_lock());
        action(layer);
        return 0;
    } catch (Fault thrown) {
        fault = thrown;
    } catch (const std::bad_alloc &) {
        fault = MEMORY;
    } catch (...) {
    }
    return 1 + layer * FAULT_COUNT + fault;
}

}  // namespace

extern "C" {

EXPORTED int64_t tk_acl_prepare(void **state, const void *description, Arguments arguments,
                                int64_t threads) noexcept {
    return guarded([&](int64_t &layer) {
        // The library sizes its workspaces for the threads that it has when it is configured.
        use_threads(threads);
        const auto *header = static_cast<const RegionPlan *>(description);
        const auto *plans = reinterpret_cast<const LayerPlan *>(header + 1);
        auto region = std::make_unique<Region>();
        region->scratch.resize(header->scratch_bytes);
        for (; layer < header->layer_count; ++layer)
            region->layers.push_back(std::make_unique<Layer>(plans[layer], arguments));
        *state = region.release();
    });
}

EXPORTED int64_t tk_acl_run(void *state, Arguments arguments, int64_t threads) noexcept {
    return guarded([&](int64_t &layer) {
        use_threads(threads);
        Region &region = *static_cast<Region *>(state);
        for (; layer < int64_t(region.layers.size()); ++layer)
            region.layers[layer]->run(arguments, region.scratch.data());
    });
}

EXPORTED void tk_acl_release(void *state) noexcept {
    guarded([&](int64_t &) { delete static_cast<Region *>(state); });
}
}
