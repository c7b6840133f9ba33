// A stand-in for the CUDA runtime and driver. Memory is host memory, kernels do nothing, and calls are counted.
// STAND_IN_GPUS and STAND_IN_MAJOR choose the number of devices and their architecture.
// `run` adds every entry point that is missing here, as a function that succeeds and does nothing.
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <dlfcn.h>

#include <cstdlib>
#include <cstring>

namespace {
constexpr int kVersion = 13020, kProcessors = 132, kSharedBytes = 232448;
constexpr size_t kMemory = 80ul << 30;
thread_local int current_device = 0;

int setting(const char* name, int usual) { return getenv(name) ? atoi(getenv(name)) : usual; }
int device_count() { return setting("STAND_IN_GPUS", 4); }
int nothing() { return 0; }

template <class Handle>
Handle new_handle() {
  static long last = 0x1000;
  return (Handle)(last += 16);
}

int attribute(int which) {
  switch (which) {
    case cudaDevAttrComputeCapabilityMajor: return setting("STAND_IN_MAJOR", 9);
    case cudaDevAttrComputeCapabilityMinor: return 0;
    case cudaDevAttrMultiProcessorCount: return kProcessors;
    case cudaDevAttrWarpSize: return 32;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin:
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor: return kSharedBytes;
    case cudaDevAttrMaxSharedMemoryPerBlock: return 49152;
    case cudaDevAttrMaxRegistersPerBlock:
    case cudaDevAttrMaxRegistersPerMultiprocessor: return 65536;
    case cudaDevAttrMaxThreadsPerMultiProcessor: return 2048;
    case cudaDevAttrMaxGridDimX: return 2147483647;
    default: return 1024;
  }
}
}  // namespace

#define RUNTIME(signature, ...) cudaError_t signature { __VA_ARGS__; return cudaSuccess; }
#define DRIVER(signature, ...) CUresult signature { __VA_ARGS__; return CUDA_SUCCESS; }

extern "C" {
// What tests read. Of the last Triton launch they get the grid, and its first `stand_in_words` parameters.
long stand_in_syncs, stand_in_waits, stand_in_launches, stand_in_triton, stand_in_words;
unsigned long stand_in_grid[3], stand_in_parameters[8];

// Devices.
RUNTIME(cudaGetDeviceCount(int* count), *count = device_count())
RUNTIME(cudaGetDevice(int* device), *device = current_device)
RUNTIME(cudaSetDevice(int device), if (device >= device_count()) return cudaErrorInvalidDevice; current_device = device)
RUNTIME(cudaDeviceGetAttribute(int* value, cudaDeviceAttr which, int), *value = attribute(which))
RUNTIME(cudaDriverGetVersion(int* version), *version = kVersion)
DRIVER(cuDeviceGetCount(int* count), *count = device_count())
DRIVER(cuDeviceGet(CUdevice* device, int index), *device = index)
DRIVER(cuDeviceGetAttribute(int* value, CUdevice_attribute which, CUdevice), *value = attribute(which))
DRIVER(cuDriverGetVersion(int* version), *version = kVersion)
DRIVER(cuCtxGetCurrent(CUcontext* context), *context = (CUcontext)(16L + 16 * current_device))
DRIVER(cuCtxGetDevice(CUdevice* device), *device = current_device)
DRIVER(cuDevicePrimaryCtxGetState(CUdevice, unsigned* flags, int* active), *flags = 0, *active = 1)

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* p, int) {
  *p = {};
  strcpy(p->name, "NVIDIA H100 stand-in");
  p->major = attribute(cudaDevAttrComputeCapabilityMajor);
  p->multiProcessorCount = kProcessors;
  p->warpSize = p->maxBlocksPerMultiProcessor = 32;
  p->totalGlobalMem = kMemory;
  p->maxThreadsPerBlock = p->maxThreadsDim[0] = p->maxThreadsDim[1] = 1024;
  p->maxThreadsDim[2] = 64;
  p->maxThreadsPerMultiProcessor = 2048;
  p->regsPerMultiprocessor = p->regsPerBlock = 65536;
  p->sharedMemPerBlock = 49152;
  p->sharedMemPerBlockOptin = kSharedBytes;
  p->sharedMemPerMultiprocessor = kSharedBytes + 1024;
  p->l2CacheSize = 1 << 20;
  p->maxGridSize[0] = 2147483647;
  p->maxGridSize[1] = p->maxGridSize[2] = 65535;
  p->memoryBusWidth = 5120;
  return cudaSuccess;
}

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned, unsigned long long,
                                             cudaDriverEntryPointQueryResult* result) {
  void* found = dlsym(RTLD_DEFAULT, name);
  *function = found ? found : (void*)nothing;
  if (result) *result = cudaDriverEntryPointSuccess;
  return cudaSuccess;
}

// Memory, which is zeroed and never freed.
RUNTIME(cudaMalloc(void** memory, size_t size), *memory = (void*)(((size_t)calloc(size + 512, 1) + 511) & ~511ul))
RUNTIME(cudaHostAlloc(void** memory, size_t size, unsigned), cudaMalloc(memory, size))
RUNTIME(cudaMemGetInfo(size_t* available, size_t* total), *available = *total = kMemory)
RUNTIME(cudaMemcpyAsync(void* to, const void* from, size_t size, cudaMemcpyKind, cudaStream_t), memmove(to, from, size))
RUNTIME(cudaMemcpy(void* to, const void* from, size_t size, cudaMemcpyKind), memmove(to, from, size), stand_in_syncs++)
RUNTIME(cudaMemsetAsync(void* memory, int value, size_t size, cudaStream_t), memset(memory, value, size))
RUNTIME(cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void*), *attributes = {})
DRIVER(cuPointerGetAttribute(void* value, CUpointer_attribute, CUdeviceptr pointer), *(CUdeviceptr*)value = pointer)

CUresult cuPointerGetAttributes(unsigned count, CUpointer_attribute* which, void** values, CUdeviceptr pointer) {
  for (unsigned i = 0; i < count; i++) {
    if (which[i] == CU_POINTER_ATTRIBUTE_DEVICE_POINTER) *(CUdeviceptr*)values[i] = pointer;
    if (which[i] == CU_POINTER_ATTRIBUTE_MEMORY_TYPE) *(unsigned*)values[i] = CU_MEMORYTYPE_DEVICE;
  }
  return CUDA_SUCCESS;
}

// Streams and events.
RUNTIME(cudaStreamSynchronize(cudaStream_t), stand_in_syncs++)
RUNTIME(cudaDeviceSynchronize(), stand_in_syncs++)
RUNTIME(cudaEventSynchronize(cudaEvent_t), stand_in_syncs++)
RUNTIME(cudaStreamWaitEvent(cudaStream_t, cudaEvent_t, unsigned), stand_in_waits++)
RUNTIME(cudaEventElapsedTime(float* milliseconds, cudaEvent_t, cudaEvent_t), *milliseconds = 10)
RUNTIME(cudaEventCreateWithFlags(cudaEvent_t* event, unsigned), *event = new_handle<cudaEvent_t>())
RUNTIME(cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned, int), *stream = new_handle<cudaStream_t>())
RUNTIME(cudaDeviceGetStreamPriorityRange(int* least, int* greatest), *least = 0, *greatest = -3)
RUNTIME(cudaStreamIsCapturing(cudaStream_t, cudaStreamCaptureStatus* status), *status = cudaStreamCaptureStatusNone)
DRIVER(cuStreamIsCapturing(CUstream, CUstreamCaptureStatus* status), *status = CU_STREAM_CAPTURE_STATUS_NONE)
// Under another name, since the headers of some Triton releases declare it with other arguments.
cudaError_t capture_info(cudaStream_t, cudaStreamCaptureStatus*) __asm__("cudaStreamGetCaptureInfo");
RUNTIME(capture_info(cudaStream_t, cudaStreamCaptureStatus* status), *status = cudaStreamCaptureStatusNone)

// PyTorch's own kernels.
RUNTIME(cudaFuncGetAttributes(cudaFuncAttributes* a, const void*), *a = {}, a->ptxVersion = a->binaryVersion = 90,
        a->maxThreadsPerBlock = 1024, a->numRegs = 32)
RUNTIME(cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* n, const void*, int, size_t, unsigned), *n = 2)
RUNTIME(cudaOccupancyMaxActiveBlocksPerMultiprocessor(int* n, const void*, int, size_t), *n = 2)
RUNTIME(cudaLaunchKernel(const void*, dim3, dim3, void**, size_t, cudaStream_t), stand_in_launches++)
RUNTIME(__cudaLaunchKernel(), stand_in_launches++)
RUNTIME(cublasCreate_v2(long* handle), *handle = new_handle<long>())
RUNTIME(cublasLtMatmulAlgoGetHeuristic(void*, void*, void*, void*, void*, void*, void*, int, void*, int* n), *n = 1)

// Triton's kernels.
DRIVER(cuModuleLoad(CUmodule* module, const char*), *module = new_handle<CUmodule>())
DRIVER(cuModuleGetFunction(CUfunction* function, CUmodule, const char*), *function = new_handle<CUfunction>())
DRIVER(cuModuleLoadData(CUmodule* module, const void* image),
       if (memcmp(image, "\177ELF", 4)) return CUDA_ERROR_INVALID_IMAGE; *module = new_handle<CUmodule>())
DRIVER(cuFuncGetAttribute(int* value, CUfunction_attribute which, CUfunction),
       *value = which == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024 : which == CU_FUNC_ATTRIBUTE_NUM_REGS ? 32 : 0)

CUresult cuLaunchKernel(CUfunction, unsigned x, unsigned y, unsigned z, unsigned, unsigned, unsigned, unsigned, CUstream,
                        void** parameters, void**) {
  stand_in_triton++;
  stand_in_grid[0] = x, stand_in_grid[1] = y, stand_in_grid[2] = z;
  for (int i = 0; i < stand_in_words; i++) stand_in_parameters[i] = *(unsigned long*)parameters[i];
  return CUDA_SUCCESS;
}
DRIVER(cuLaunchKernelEx(const CUlaunchConfig* c, CUfunction function, void** parameters, void**),
       cuLaunchKernel(function, c->gridDimX, c->gridDimY, c->gridDimZ, 0, 0, 0, 0, 0, parameters, 0))
}
