// Enough of CUDA to run TVM's kernels on a CPU. simt.cc has the threads and the instructions.
#include <math.h>
#include <stdint.h>
#include <string.h>

#define __global__
#define __device__
#define __forceinline__ static
#define __launch_bounds__(...)
#define __align__(n)
#define __shared__ static
#define CUDART_INF_F INFINITY
using uint = unsigned;
using uchar = unsigned char;
using half = _Float16;

struct nv_bfloat16 {
  uint16_t bits;
  nv_bfloat16() = default;
  nv_bfloat16(float x) {
    uint word;
    memcpy(&word, &x, 4);
    bits = x != x ? 0x7fff : (word + 0x7fff + (word >> 16 & 1)) >> 16;
  }
  operator float() const {
    uint word = uint(bits) << 16;
    float x;
    return memcpy(&x, &word, 4), x;
  }
};

#define VECTORS(T, name)                                                        \
  struct name##1 { T x; };                                                      \
  struct alignas(2 * sizeof(T)) name##2 { T x, y; };                            \
  struct alignas(sizeof(T) > 4 ? 16 : 4 * sizeof(T)) name##4 { T x, y, z, w; }; \
  inline name##1 make_##name##1(T x) { return {x}; }                            \
  inline name##2 make_##name##2(T x, T y) { return {x, y}; }                    \
  inline name##4 make_##name##4(T x, T y, T z, T w) { return {x, y, z, w}; }
VECTORS(float, float) VECTORS(double, double) VECTORS(int, int) VECTORS(uint, uint)
VECTORS(half, half) VECTORS(nv_bfloat16, nv_bfloat16) VECTORS(signed char, char)
VECTORS(uchar, uchar) VECTORS(short, short) VECTORS(unsigned short, ushort)
VECTORS(long long, longlong)
template <class T> uint pack(T x, T y) { T pair[] = {x, y}; return *(uint*)pair; }
#define __pack_half2 pack<half>
#define __pack_nv_bfloat162 pack<nv_bfloat16>
inline half __float2half_rn(float x) { return x; }
inline nv_bfloat16 __float2bfloat16_rn(float x) { return x; }
inline uint __float_as_uint(float x) { return *(uint*)&x; }
inline float __uint_as_float(uint x) { return *(float*)&x; }
inline float __fdiv_rn(float x, float y) { return x / y; }
inline float __fsqrt_rn(float x) { return sqrtf(x); }
template <class A, class B> auto max(A a, B b) { return a > b ? a : b; }
template <class A, class B> auto min(A a, B b) { return a < b ? a : b; }

struct Index { int x, y, z; };
extern Index threadIdx, blockIdx;
extern uchar* shared_memory;
enum Type { int8, uint8, float16, bfloat16 };

void launch(void (*kernel)(void**), void** arguments, const int* sizes);
void __syncthreads();
void shuffle(const void* value, void* result, int size, int lane, bool is_relative);
void copy_async(int size, void* to, const void* from, int inside);
void commit_copies();
void await_copies(int in_flight);
void publish_copies();
void dp4a(Type left, Type right, void* c, void* a, void* b);
void load_matrices(bool transposed, void* fragment, void* row);
void warp_product(Type left, Type right, bool saturate, void* c, void* a, void* b);
void begin_products();
void warpgroup_product(Type left, Type right, bool saturate, int columns, bool a_transposed,
                       bool b_transposed, void* c, uint64_t a, uint64_t b);
void commit_products();
void await_products(int in_flight);

inline size_t __cvta_generic_to_shared(void* p) { return (uchar*)p - shared_memory; }
inline uint __activemask() { return ~0u; }
template <class T> T __shfl_sync(uint, T value, int lane, int) {
  T result;
  return shuffle(&value, &result, sizeof(T), lane, false), result;
}
template <class T> T __shfl_down_sync(uint, T value, int by, int) {
  T result;
  return shuffle(&value, &result, sizeof(T), by, true), result;
}
