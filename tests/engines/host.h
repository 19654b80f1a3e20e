// Enough of CUDA to run a kernel on the host, one thread after another.
//
// A kernel that synchronises gets a real thread for each of a block's. These too run one at a time,
// each up to its next barrier, so a result that depends on their order shows when that is reversed.

#include <pthread.h>
#include <semaphore.h>

#define __device__
#define __global__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __shared__ static

struct ThreadIndex { unsigned x; };
static ThreadIndex blockIdx, blockDim;
static thread_local ThreadIndex threadIdx;
static sem_t turns[1024];
static bool last_first;

inline void pass_turn() {
  sem_post(&turns[(threadIdx.x + (last_first ? blockDim.x - 1 : 1)) % blockDim.x]);
}

inline void __syncthreads() {
  pass_turn();
  sem_wait(&turns[threadIdx.x]);
}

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
void together(void (*kernel)(Argument), const Argument* argument, unsigned blocks) {
  struct Seat { void (*kernel)(Argument); const Argument* argument; unsigned blocks; pthread_t id; };
  static Seat seats[1024];
  for (unsigned i = 0; i < blockDim.x; ++i) sem_init(&turns[i], 0, 0);
  for (unsigned i = 0; i < blockDim.x; ++i) {
    seats[i] = {kernel, argument, blocks};
    pthread_create(&seats[i].id, nullptr, [](void* given) -> void* {
      const Seat* seat = static_cast<Seat*>(given);
      sem_wait(&turns[threadIdx.x = seat - seats]);
      for (unsigned block = 0; block < seat->blocks; ++block) {
        blockIdx.x = last_first ? seat->blocks - 1 - block : block;
        seat->kernel(*seat->argument);
        __syncthreads();
      }
      pass_turn();
      return nullptr;
    }, &seats[i]);
  }
  sem_post(&turns[last_first ? blockDim.x - 1 : 0]);
  for (unsigned i = 0; i < blockDim.x; ++i) pthread_join(seats[i].id, nullptr);
}

// Without barriers, threads run last to first, so a kernel that relied on their order would show it.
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

#define EXPORT_GRID                                                                             \
  extern "C" int argument_bytes() { return bytes_of(entry); }                                   \
  extern "C" void grid(const void* words, long blocks, long threads, long syncs, long reverse) { \
    last_first = reverse;                                                                       \
    over_grid(entry, words, blocks, threads, syncs);                                            \
  }
