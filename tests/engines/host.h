// Enough of CUDA to run a kernel on the host, one thread after another.
// A kernel that synchronises gets a real thread for each of a block's.

#include <pthread.h>

#define __device__
#define __global__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __shared__ static

struct ThreadIndex { unsigned x; };
static ThreadIndex blockIdx, blockDim;
static thread_local ThreadIndex threadIdx;
static pthread_barrier_t barrier;

inline void __syncthreads() { pthread_barrier_wait(&barrier); }

inline int __syncthreads_count(bool vote) {
  static bool votes[1024];
  votes[threadIdx.x] = vote;
  __syncthreads();
  int count = 0;
  for (unsigned i = 0; i < blockDim.x; ++i) count += votes[i];
  __syncthreads();
  return count;
}

inline unsigned __umulhi(unsigned a, unsigned b) { return (unsigned long long)a * b >> 32; }
inline unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }
inline float __uint_as_float(unsigned x) { return __builtin_bit_cast(float, x); }
inline void atomicMax(int* at, int x) { *at = x > *at ? x : *at; }

// Runs the blocks in turn on one set of threads.
template <class Argument>
void together(void (*kernel)(Argument), const Argument* argument, long blocks) {
  struct Seat { void (*kernel)(Argument); const Argument* argument; unsigned number; pthread_t id; };
  static Seat seats[1024];
  blockIdx.x = blocks - 1;
  pthread_barrier_init(&barrier, nullptr, blockDim.x);
  for (unsigned i = 0; i < blockDim.x; ++i) {
    seats[i] = {kernel, argument, i};
    pthread_create(&seats[i].id, nullptr, [](void* given) -> void* {
      const Seat& seat = *static_cast<Seat*>(given);
      for (threadIdx.x = seat.number; blockIdx.x != ~0u; __syncthreads()) {
        seat.kernel(*seat.argument);
        __syncthreads();
        if (threadIdx.x == 0) --blockIdx.x;
      }
      return nullptr;
    }, &seats[i]);
  }
  for (unsigned i = 0; i < blockDim.x; ++i) pthread_join(seats[i].id, nullptr);
  pthread_barrier_destroy(&barrier);
}

// Threads run last to first, so a kernel that relied on their order would show it.
template <class Argument>
void over_grid(void (*kernel)(Argument), const void* words, long blocks, long threads, bool syncs) {
  Argument argument;
  __builtin_memcpy(&argument, words, sizeof argument);
  blockDim.x = threads;
  if (syncs) return together(kernel, &argument, blocks);
  for (blockIdx.x = blocks; blockIdx.x--;)
    for (threadIdx.x = threads; threadIdx.x--;) kernel(argument);
}

template <class Argument>
int bytes_of(void (*)(Argument)) { return sizeof(Argument); }

#define EXPORT_GRID                                                                \
  extern "C" int argument_bytes() { return bytes_of(entry); }                      \
  extern "C" void grid(const void* words, long blocks, long threads, long syncs) { \
    over_grid(entry, words, blocks, threads, syncs);                               \
  }
