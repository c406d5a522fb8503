// What TVM calls of NVIDIA's driver, or with -DRUNTIME of libcudart, for a Hopper that is emulated.
//
// A module is the path of a library of kernels. The host faults if it touches the device's memory.
#include <dlfcn.h>
#include <sys/mman.h>

#include <chrono>
#include <map>
#include <string>

#include "simt.h"

enum { success, invalid_value, not_found = 500 };
constexpr size_t memory_bytes = 1ul << 32;
constexpr int plain_shared_bytes = 48 << 10, most_shared_bytes = 227 << 10;
extern char* memory;

struct Access {
  Access() { mprotect(memory, memory_bytes, PROT_READ | PROT_WRITE); }
  ~Access() { mprotect(memory, memory_bytes, PROT_NONE); }
};

#ifndef RUNTIME

char* memory = (char*)mmap(0, memory_bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
struct Kernel { void (*run)(void**, const int*); int shared_bytes; };
struct Config { Index grid, block; int shared_bytes; };

extern "C" {
int cuGetErrorName(int, const char** name) { return *name = "refused by the emulator", success; }
int cuDeviceGetName(char* name, int, int) { return strcpy(name, "Emulated Hopper"), success; }
int cuModuleLoadData(void** module, const char* path) { return (*module = dlopen(path, RTLD_NOW)) ? success : not_found; }
int cuModuleUnload(void*) { return success; }
int cuModuleGetFunction(Kernel** kernel, void* module, const char* name) {
  void* run = dlsym(module, ("run_" + std::string(name)).c_str());
  return *kernel = new Kernel{decltype(Kernel::run)(run), plain_shared_bytes}, run ? success : not_found;
}
int cuFuncSetAttribute(Kernel* kernel, int attribute, int value) {
  if (attribute == 8) kernel->shared_bytes = value;
  return kernel->shared_bytes <= most_shared_bytes ? success : invalid_value;
}
int cuLaunchKernelEx(const Config* config, Kernel* kernel, void** arguments, void**) {
  auto [grid, block, shared_bytes] = *config;
  if (shared_bytes > kernel->shared_bytes || block.x * block.y * block.z > 1024) return invalid_value;
  int sizes[] = {0, grid.x, block.x, block.y, block.z, shared_bytes, false};
  Access access;
  for (blockIdx.z = 0; blockIdx.z < grid.z; ++blockIdx.z)
    for (blockIdx.y = 0; blockIdx.y < grid.y; ++blockIdx.y) kernel->run(arguments, sizes);
  return success;
}
}

#else

using Clock = std::chrono::steady_clock;
using Event = Clock::time_point;

extern "C" {
const char* cudaGetErrorName(int) { return "refused by the emulator"; }
const char* cudaGetErrorString(int) { return "refused by the emulator"; }
int cudaGetDeviceCount(int* count) { return *count = 1, success; }
int cudaGetDevice(int* device) { return *device = 0, success; }
int cudaDeviceGetAttribute(int* value, int attribute, int) {
  // Threads, a warp, the compute capability's two parts, and the shared memory to opt in to.
  std::map<int, int> known = {{1, 1024}, {10, 32}, {75, 9}, {76, 0}, {97, most_shared_bytes}};
  return known.count(attribute) ? *value = known[attribute], success : invalid_value;
}
int cudaMemGetInfo(size_t* free, size_t* total) { return *free = *total = memory_bytes, success; }
int cudaMalloc(void** pointer, size_t size) {
  static size_t used;
  Access access;
  *pointer = memory + used, used += (size + 255) / 256 * 256;
  return used <= memory_bytes ? memset(*pointer, 0x7f, size), success : invalid_value;
}
int cudaMemcpyAsync(void* to, const void* from, size_t size, int, void*) {
  Access access;
  return memcpy(to, from, size), success;
}
int cudaEventCreate(Event** event) { return *event = new Event, success; }
int cudaEventDestroy(Event* event) { return delete event, success; }
int cudaEventRecord(Event* event, void*) { return *event = Clock::now(), success; }
int cudaEventElapsedTime(float* milliseconds, Event* start, Event* end) {
  return *milliseconds = std::chrono::duration<float, std::milli>(*end - *start).count(), success;
}
int cudaSetDevice(int) { return success; }
int cudaFree(void*) { return success; }
int cudaGetLastError() { return success; }
int cudaPeekAtLastError() { return success; }
int cudaEventSynchronize(Event*) { return success; }
int cudaStreamSynchronize(void*) { return success; }
}

#endif
