"""Prints the architecture of the first NVIDIA GPU. This is a program, which `kind.py` runs.

It calls the driver itself, so that naming a target needs no extra.
"""

import ctypes
import sys

_COMPUTE_CAPABILITY = 75, 76


def main() -> None:
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        sys.exit("This machine has no NVIDIA driver.")
    device, digits = ctypes.c_int(), (ctypes.c_int(), ctypes.c_int())
    status = driver.cuInit(0) or driver.cuDeviceGet(ctypes.byref(device), 0)
    for digit, attribute in zip(digits, _COMPUTE_CAPABILITY, strict=True):
        status = status or driver.cuDeviceGetAttribute(ctypes.byref(digit), attribute, device)
    if status:
        sys.exit(f"The NVIDIA driver finds no GPU (error {status}).")
    print(f"sm_{digits[0].value}{digits[1].value}")


if __name__ == "__main__":
    main()
