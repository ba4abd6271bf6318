// The exact bounds of torch's CPU allocations. A library of its own, because tracking starts when torch is imported,
// and libcuda.so.1 is loaded only by a process that launches a kernel.
#pragma once

#include <cstdint>

#pragma GCC visibility push(default)
extern "C" {

// Returns false if libc10.so is not loaded, or does not allocate with posix_memalign.
bool start_tracking_allocations();

// Finds the allocation with begin <= address <= end. The end counts, because an empty view may point there.
bool find_allocation(uint64_t address, uint64_t* begin, uint64_t* end);
}
#pragma GCC visibility pop
