// A stand-in for the CUDA runtime, the driver and cuBLAS. Memory is the host's, and kernels do nothing.
// library.py adds every entry point that is missing here, as a function that succeeds and does nothing.
#include "runtime.h"

#include <dlfcn.h>
#include <sys/mman.h>

#include <atomic>
#include <cstring>
#include <map>
#include <mutex>
#include <vector>

#define LINKAGE __attribute__((weak))  // so that a library which builds on this one can replace any of them

static_assert(CUDART_VERSION / 1000 == TORCH_CUDA_MAJOR, "these headers are of another CUDA release than torch's");

Gpu gpu;
int device_count;
thread_local int current_device;
thread_local bool is_dry;

long next_handle() {
  static std::atomic<long> last = 0x1000;
  return last += 16;
}

namespace {
constexpr int kThreadsPerBlock = 1024, kThreadsPerProcessor = 2048, kRegisters = 65536, kReservedSharedBytes = 1024;
constexpr int kMostBlocks = 2147483647, kWarp = 32;
constexpr int kUnknown = 1;  // what no real GPU reports, so that a program which depends on it is a miss

struct Allocation {
  size_t size;
  bool is_pinned;
};

thread_local std::vector<int> pushed_devices;
std::mutex lock;
auto& allocations = *new std::map<const void*, Allocation>;  // never destroyed, since a thread may outlive `main`

int nothing() { return 0; }

int attribute(int which) {
  switch (which) {
    case cudaDevAttrComputeCapabilityMajor: return gpu.major;
    case cudaDevAttrComputeCapabilityMinor: return gpu.minor;
    case cudaDevAttrMultiProcessorCount: return gpu.processors;
    case cudaDevAttrL2CacheSize: return gpu.l2_bytes;
    case cudaDevAttrWarpSize: return kWarp;
    case cudaDevAttrMaxSharedMemoryPerBlock: return kUsualSharedBytes;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin: return gpu.shared_bytes;
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor: return gpu.shared_bytes + kReservedSharedBytes;
    case cudaDevAttrMaxRegistersPerBlock:
    case cudaDevAttrMaxRegistersPerMultiprocessor: return kRegisters;
    case cudaDevAttrMaxThreadsPerBlock: return kThreadsPerBlock;
    case cudaDevAttrMaxThreadsPerMultiProcessor: return kThreadsPerProcessor;
    case cudaDevAttrMaxGridDimX: return kMostBlocks;
    default: return kUnknown;
  }
}

// The pages read as zeros, and take no memory until they are written.
cudaError_t allocate(void** memory, size_t size, bool is_pinned) {
  size += 512;  // a kernel may read a little past the end
  *memory = mmap(0, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (*memory == MAP_FAILED) return cudaErrorMemoryAllocation;
  std::lock_guard held(lock);
  allocations[*memory] = {size, is_pinned};
  return cudaSuccess;
}

void release(void* memory) {
  std::lock_guard held(lock);
  if (auto found = allocations.extract(memory)) munmap(memory, found.mapped().size);
}

bool is_pinned(const void* at) {
  std::lock_guard held(lock);
  auto after = allocations.upper_bound(at);
  if (after == allocations.begin()) return false;
  auto& [start, allocation] = *--after;
  return allocation.is_pinned && size_t(at) - size_t(start) < allocation.size;
}
}  // namespace

extern "C" {
void stand_in_describe(const Gpu* each, int count) { gpu = *each, device_count = count; }
void stand_in_dry(int on) { is_dry = on; }

// Errors. The real library would ask the driver for their texts.
LINKAGE const char* cudaGetErrorName(cudaError_t) { return "cudaErrorStandIn"; }
LINKAGE const char* cudaGetErrorString(cudaError_t error) {
  if (error == cudaErrorStreamCaptureUnsupported) return "the host may not wait for the device during a capture";
  return error == cudaErrorInvalidDevice ? "invalid device ordinal" : "the stand-in runtime refused a call";
}
DRIVER(cuGetErrorName(CUresult, const char** text), *text = cudaGetErrorName(cudaErrorUnknown))
DRIVER(cuGetErrorString(CUresult, const char** text), *text = cudaGetErrorString(cudaErrorUnknown))

// Devices.
RUNTIME(cudaGetDeviceCount(int* count), *count = device_count)
RUNTIME(cudaGetDevice(int* device), *device = current_device)
RUNTIME(cudaSetDevice(int device), if (device >= device_count) return cudaErrorInvalidDevice; current_device = device)
RUNTIME(cudaDeviceGetAttribute(int* value, cudaDeviceAttr which, int), *value = attribute(which))
RUNTIME(cudaDriverGetVersion(int* version), *version = CUDART_VERSION)
DRIVER(cuDeviceGetCount(int* count), *count = device_count)
DRIVER(cuDeviceGet(CUdevice* device, int index), *device = index)
DRIVER(cuDeviceGetAttribute(int* value, CUdevice_attribute which, CUdevice), *value = attribute(which))
DRIVER(cuDriverGetVersion(int* version), *version = CUDART_VERSION)
DRIVER(cuGetExportTable(const void**, const CUuuid*), return CUDA_ERROR_NOT_FOUND)  // NVRTC does without

LINKAGE cudaError_t cudaGetDeviceProperties(cudaDeviceProp* p, int) {
  *p = {};
  strcpy(p->name, gpu.name);
  p->major = gpu.major;
  p->minor = gpu.minor;
  p->multiProcessorCount = gpu.processors;
  p->totalGlobalMem = gpu.memory_bytes;
  p->l2CacheSize = gpu.l2_bytes;
  p->sharedMemPerBlock = kUsualSharedBytes;
  p->sharedMemPerBlockOptin = gpu.shared_bytes;
  p->sharedMemPerMultiprocessor = gpu.shared_bytes + kReservedSharedBytes;
  p->warpSize = p->maxBlocksPerMultiProcessor = kWarp;
  p->maxThreadsPerBlock = p->maxThreadsDim[0] = p->maxThreadsDim[1] = kThreadsPerBlock;
  p->maxThreadsDim[2] = 64;
  p->maxThreadsPerMultiProcessor = kThreadsPerProcessor;
  p->regsPerMultiprocessor = p->regsPerBlock = kRegisters;
  p->maxGridSize[0] = kMostBlocks;
  p->maxGridSize[1] = p->maxGridSize[2] = 65535;
  p->memoryBusWidth = kUnknown;
  return cudaSuccess;
}

LINKAGE cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned, unsigned long long,
                                                     cudaDriverEntryPointQueryResult* result) {
  void* found = dlsym(RTLD_DEFAULT, name);
  *function = found ? found : (void*)nothing;
  if (result) *result = cudaDriverEntryPointSuccess;
  return cudaSuccess;
}

// Contexts. A device has only its primary one, and making that current selects the device for the runtime too.
DRIVER(cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device), *context = (CUcontext)(1L + device))
DRIVER(cuDevicePrimaryCtxGetState(CUdevice, unsigned* flags, int* active), *flags = 0, *active = 1)
DRIVER(cuCtxGetCurrent(CUcontext* context), cuDevicePrimaryCtxRetain(context, current_device))
DRIVER(cuCtxGetDevice(CUdevice* device), *device = current_device)
DRIVER(cuCtxSetCurrent(CUcontext context), if (context) current_device = (long)context - 1)
DRIVER(cuCtxPushCurrent(CUcontext context), pushed_devices.push_back(current_device); cuCtxSetCurrent(context))
DRIVER(cuCtxPopCurrent(CUcontext*), current_device = pushed_devices.back(); pushed_devices.pop_back())

// Memory.
RUNTIME(cudaMalloc(void** memory, size_t size), return allocate(memory, size, false))
RUNTIME(cudaMallocAsync(void** memory, size_t size, cudaStream_t), return cudaMalloc(memory, size))
RUNTIME(cudaHostAlloc(void** memory, size_t size, unsigned), return allocate(memory, size, true))
RUNTIME(cudaFree(void* memory), release(memory))
RUNTIME(cudaFreeAsync(void* memory, cudaStream_t), return cudaFree(memory))
RUNTIME(cudaFreeHost(void* memory), return cudaFree(memory))
RUNTIME(cudaMemGetInfo(size_t* available, size_t* total), *available = *total = gpu.memory_bytes)
RUNTIME(cudaMemcpyAsync(void* to, const void* from, size_t size, cudaMemcpyKind, cudaStream_t),
        if (!is_dry) memmove(to, from, size))
RUNTIME(cudaMemcpy(void* to, const void* from, size_t size, cudaMemcpyKind kind),
        cudaMemcpyAsync(to, from, size, kind, 0); return cudaStreamSynchronize(0))
RUNTIME(cudaMemsetAsync(void* memory, int value, size_t size, cudaStream_t), if (!is_dry) memset(memory, value, size))
RUNTIME(cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* at), *attributes = {};
        if (is_pinned(at)) attributes->type = cudaMemoryTypeHost)
DRIVER(cuPointerGetAttribute(void* value, CUpointer_attribute, CUdeviceptr pointer), *(CUdeviceptr*)value = pointer)

LINKAGE CUresult cuPointerGetAttributes(unsigned count, CUpointer_attribute* which, void** values, CUdeviceptr at) {
  for (unsigned i = 0; i < count; i++) {
    if (which[i] == CU_POINTER_ATTRIBUTE_DEVICE_POINTER) *(CUdeviceptr*)values[i] = at;
    if (which[i] == CU_POINTER_ATTRIBUTE_MEMORY_TYPE) *(unsigned*)values[i] = CU_MEMORYTYPE_DEVICE;
  }
  return CUDA_SUCCESS;
}

// Streams and events.
RUNTIME(cudaEventCreateWithFlags(cudaEvent_t* event, unsigned), *event = new_handle<cudaEvent_t>())
RUNTIME(cudaEventElapsedTime(float* milliseconds, cudaEvent_t, cudaEvent_t), *milliseconds = 10)
RUNTIME(cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned, int), *stream = new_handle<cudaStream_t>())
RUNTIME(cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned), *stream = new_handle<cudaStream_t>())
RUNTIME(cudaDeviceGetStreamPriorityRange(int* least, int* greatest), *least = 0, *greatest = -3)
RUNTIME(cudaStreamIsCapturing(cudaStream_t, cudaStreamCaptureStatus* status), *status = cudaStreamCaptureStatusNone)
DRIVER(cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus* status),
       cudaStreamIsCapturing(stream, (cudaStreamCaptureStatus*)status))
// Under another name, since the headers of some Triton releases declare it with other arguments.
cudaError_t capture_info(cudaStream_t, int*, long*, long*) __asm__("cudaStreamGetCaptureInfo");
RUNTIME(capture_info(cudaStream_t, int* status, long*, long*), *status = cudaStreamCaptureStatusNone)

// What the host code of PyTorch's kernels, of cuBLAS and of Triton asks before a launch.
RUNTIME(cudaFuncGetAttributes(cudaFuncAttributes* a, const void*), *a = {}, a->numRegs = 32,
        a->ptxVersion = a->binaryVersion = gpu.major * 10 + gpu.minor, a->maxThreadsPerBlock = kThreadsPerBlock)
RUNTIME(cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* n, const void*, int, size_t, unsigned), *n = 2)
RUNTIME(cudaOccupancyMaxActiveBlocksPerMultiprocessor(int* n, const void*, int, size_t), *n = 2)
RUNTIME(cublasCreate_v2(long* handle), *handle = new_handle<long>())
RUNTIME(cublasLtMatmulAlgoGetHeuristic(void*, void*, void*, void*, void*, void*, void*, int, void*, int* n), *n = 1)
DRIVER(cuModuleLoad(CUmodule* module, const char*), *module = new_handle<CUmodule>())
DRIVER(cuModuleLoadData(CUmodule* module, const void*), *module = new_handle<CUmodule>())
DRIVER(cuModuleGetFunction(CUfunction* function, CUmodule module, const char*), *function = (CUfunction)module)
DRIVER(cuFuncGetAttribute(int* value, CUfunction_attribute which, CUfunction),
       *value = which == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? kThreadsPerBlock
                : which == CU_FUNC_ATTRIBUTE_NUM_REGS            ? 32
                                                                 : 0)
}
