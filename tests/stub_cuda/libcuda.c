// A libcuda.so.1 on which nothing runs. It checks tensor maps against the rules in cuda.h, and
// refuses work from a thread that has no context, as the real one does.
#include <stddef.h>
#include <stdint.h>
#include <string.h>

enum { INVALID_VALUE = 1, INVALID_CONTEXT = 201 };
int stub_multiprocessors, stub_shared_bytes;
long stub_launches, stub_encodes;
// If set, is given each launch, and returns its status.
int (*stub_on_launch)(const void *config, void *function, void **parameters);
static __thread void *context;

int cuDriverGetVersion(int *version) { *version = 13000; return 0; }
int cuDeviceGet(int *device, int index) { *device = index; return 0; }
int cuDevicePrimaryCtxRetain(void **out, int device) { *out = (void *)(device + 1L); return 0; }
int cuCtxGetCurrent(void **out) { *out = context; return 0; }
int cuCtxSetCurrent(void *given) { context = given; return 0; }
int cuCtxGetDevice(int *device) { *device = (long)context - 1; return 0; }
int cuGetErrorString(int code, const char **text) { *text = "the stub refused"; return 0; }
int cuModuleLoadData(void **module, const void *image) {
  static long count;
  *module = (void *)__sync_add_and_fetch(&count, 1);
  return 0;
}
int cuModuleGetFunction(void **out, void *module, const char *name) { *out = module; return 0; }
int cuFuncGetAttribute(int *value, int attribute, void *function) {
  *value = attribute == 0 ? 1024 : 0;  // 0 is the most threads in a block.
  return 0;
}
int cuDeviceGetAttribute(int *value, int attribute, int device) {
  switch (attribute) {
    case 10: *value = 32; break;
    case 16: *value = stub_multiprocessors; break;
    case 81: case 97: case 150: *value = stub_shared_bytes; break;
    default: *value = 65536;
  }
  return 0;
}
int cuStreamIsCapturing(void *stream, int *status) { *status = 0; return 0; }
int cuPointerGetAttribute(uint64_t *out, int attribute, uint64_t address) {
  *out = address;
  return 0;
}

// Triton links against these, and needs nothing of them.
#define SUCCEEDS(name) int name() { return 0; }
SUCCEEDS(cuInit) SUCCEEDS(cuCtxGetLimit) SUCCEEDS(cuCtxSetLimit) SUCCEEDS(cuModuleUnload)
SUCCEEDS(cuFuncSetAttribute) SUCCEEDS(cuFuncSetCacheConfig) SUCCEEDS(cuDeviceGetCount)

int cuLaunchKernelEx(const void *config, void *function, void **parameters, void **extra) {
  if (!context) return INVALID_CONTEXT;
  stub_launches++;
  return stub_on_launch ? stub_on_launch(config, function, parameters) : 0;
}

// Every argument shows in the map, and no byte of it is left zero by default.
int cuTensorMapEncodeTiled(uint64_t *map, int type, unsigned rank, void *address,
                           const uint64_t *sizes, const uint64_t *strides, const unsigned *box,
                           const unsigned *steps, int interleave, int swizzle, int l2, int fill) {
  static const int type_bytes[] = {1, 2, 4, 4, 8, 8, 2, 4, 8, 2, 4, 4, 4};
  if (!context) return INVALID_CONTEXT;
  stub_encodes++;
  if ((uintptr_t)map % 64 || !rank || rank > 5 || (uintptr_t)address % 16) return INVALID_VALUE;
  memset(map, 0xFF, 128);
  map[0] = (uint64_t)address;
  for (unsigned i = 0; i < rank; i++) {
    if (!sizes[i] || sizes[i] > 1ull << 32 || !box[i] || box[i] > 256) return INVALID_VALUE;
    map[2 + i] = sizes[i] << 32 | box[i];
    if (i + 1 == rank) break;
    if (strides[i] % 16 || strides[i] >= 1ull << 40) return INVALID_VALUE;
    map[8 + i] = strides[i];
  }
  map[15] = fill << 24 | l2 << 16 | swizzle << 8 | type;
  unsigned row_bytes = box[0] * type_bytes[type];
  return row_bytes % 16 || (swizzle && row_bytes > 16u << swizzle) ? INVALID_VALUE : 0;
}
