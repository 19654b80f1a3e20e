// Enough of CUDA to run a kernel on the host, one thread after another.

#define __device__
#define __global__
#define __forceinline__ inline
#define __launch_bounds__(...)

static struct { unsigned x; } blockIdx, blockDim, threadIdx;

inline unsigned __umulhi(unsigned a, unsigned b) { return (unsigned long long)a * b >> 32; }
inline unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }
inline float __uint_as_float(unsigned x) { return __builtin_bit_cast(float, x); }
inline void atomicMax(int* at, int x) { *at = x > *at ? x : *at; }

// Threads run last to first, so a kernel that relied on their order would show it.
template <class Argument>
int over_grid(void (*kernel)(Argument), const void* words, long bytes, long blocks, long threads) {
  if (bytes != sizeof(Argument)) return 1;
  blockDim.x = threads;
  for (blockIdx.x = blocks; blockIdx.x--;)
    for (threadIdx.x = threads; threadIdx.x--;) kernel(*static_cast<const Argument*>(words));
  return 0;
}

#define EXPORT_GRID                                                              \
  extern "C" int grid(const void* words, long bytes, long blocks, long threads) { \
    return over_grid(entry, words, bytes, blocks, threads);                      \
  }
