// How anything in the stand-in fails.
#pragma once

// All else is hidden, so the real header decides what the library exports.
#pragma GCC visibility push(default)
#include <cuda.h>
#pragma GCC visibility pop

#include <string>

struct Fault {
  CUresult code;
  std::string message;
};

std::string formatted(const char *format, ...) __attribute__((format(printf, 1, 2)));

// Throws a `Fault`.
[[noreturn]] void fail(CUresult code, const char *format, ...)
    __attribute__((format(printf, 2, 3), cold));
