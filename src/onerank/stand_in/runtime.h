// What runtime.cpp shares with a library that builds on it.
#pragma once
#include <cuda.h>
#include <cuda_runtime_api.h>

#define RUNTIME(signature, ...) LINKAGE cudaError_t signature { __VA_ARGS__; return cudaSuccess; }
#define DRIVER(signature, ...) LINKAGE CUresult signature { __VA_ARGS__; return CUDA_SUCCESS; }

constexpr int kUsualSharedBytes = 48 << 10;  // a kernel must ask for more than this

struct Gpu {
  char name[256];
  long memory_bytes, major, minor, processors, shared_bytes, l2_bytes;
};

extern Gpu gpu;
extern int device_count;
extern thread_local int current_device;
extern thread_local bool is_dry;  // a kernel's host code runs only for its checks and its layouts

long next_handle();  // one series for all kinds, so that no event is taken for a stream

template <class Handle>
Handle new_handle() {
  return (Handle)next_handle();
}
