#pragma once

#include "streams.h"

// Checks a launch against the limits, and copies its parameters.
Work kernel_work(const CUDA_KERNEL_NODE_PARAMS &, CUcontext);
