// What the stand-in exports besides the driver API, for tests and for stand-ins of libraries.
#pragma once

#pragma GCC visibility push(default)
#include <cuda.h>

extern "C" {

// How often a driver function was called, by its name with no `_v2`. There are also the totals
// "kernel launches" (calls that queue one, captured or not), "kernels run" (in graphs too),
// "graph launches", "copies", "synchronisations" (calls that make the host wait) and "faults".
long standInCount(const char *name);

// Why the latest call or queued work failed, or "".
const char *standInLastFault(void);

// Queues `function(data)` as a kernel would be, in a captured graph too.
CUresult standInEnqueue(CUstream stream, void (*function)(void *), void *data);

// The same, and calls `release(data)` once no stream or graph holds the work.
CUresult standInEnqueueOwned(CUstream stream, void (*function)(void *), void *data,
                             void (*release)(void *));

// Where the host may read and write this device memory. If one allocation does not hold it all,
// this gives null, and the next synchronisation fails.
void *standInMemory(CUdeviceptr address, size_t bytes);

// Makes the next synchronisation fail with this message.
void standInFail(const char *message);

// The bytes of device memory that are allocated.
size_t standInBytesInUse(void);
}
#pragma GCC visibility pop
