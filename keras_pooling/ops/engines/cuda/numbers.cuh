// Element types and their arithmetic. No CUDA header is needed, so NVRTC alone compiles this.

#define DEVICE __device__ __forceinline__
#define EACH(name, count) _Pragma("unroll") for (int name = 0; name < count; ++name)

using int8 = signed char;
using int16 = short;
using int32 = int;
using int64 = long long;
using uint8 = unsigned char;
using uint16 = unsigned short;
using uint32 = unsigned int;
using uint64 = unsigned long long;
using float32 = float;
using float64 = double;

struct float16 {
  uint16 bits;
  float16() = default;
#ifdef __CUDA_ARCH__
  DEVICE explicit float16(float x) { asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x)); }
  DEVICE operator float() const {
    float x;
    asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
    return x;
  }
#else
  explicit float16(float x) : bits(__builtin_bit_cast(uint16, _Float16(x))) {}
  operator float() const { return __builtin_bit_cast(_Float16, bits); }
#endif
};

struct bfloat16 {
  uint16 bits;
  bfloat16() = default;
  DEVICE explicit bfloat16(float x) {  // to nearest, ties to even
#if __CUDA_ARCH__ >= 800
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(x));
#else
    const uint32 word = __float_as_uint(x);
    bits = x != x ? 0x7FC0 : (word + 0x7FFF + (word >> 16 & 1)) >> 16;
#endif
  }
  DEVICE operator float() const { return __uint_as_float(uint32(bits) << 16); }
};

template <class T>
DEVICE bool greater(T a, T b) {
  return a > b;
}

#ifdef __CUDA_ARCH__
// CuPy compiles with -ftz=true, under which `>` would see every denormal as zero.
DEVICE bool greater(float a, float b) {
  int result;
  asm("{ .reg .pred p; setp.gt.f32 p, %1, %2; selp.s32 %0, 1, 0, p; }"
      : "=r"(result)
      : "f"(a), "f"(b));
  return result;
}
#endif

// `opaque` returns `x`, and `next_draw` returns `pointer + count`. Both hide from the compiler how
// the result was computed. It would otherwise recompute the value at each use, or reorder a sum of
// offsets so that a thread's targets no longer share a partial sum.
template <class T>
DEVICE T opaque(T x) {
#ifdef __CUDA_ARCH__
  if constexpr (sizeof(T) == 4) asm("" : "+r"(x));
#endif
  return x;
}

template <class T>
DEVICE T* advanced(T* pointer, uint32 count) {
#ifdef __CUDA_ARCH__
  uint64 address = __cvta_generic_to_global(pointer + count);
  asm("" : "+l"(address));
  return static_cast<T*>(__cvta_global_to_generic(address));
#else
  return pointer + count;
#endif
}

// N neighbouring elements. A pack of 16 bytes or more is loaded and stored 16 bytes at a time.
template <class T, int N>
struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Pack {
  T at[N];
};

template <int N, class T>
DEVICE Pack<T, N> load(const T* address) {
  return *reinterpret_cast<const Pack<T, N>*>(address);
}

template <class T, class From, int N>
DEVICE void store(T* address, const From (&values)[N]) {
  Pack<T, N> pack;
  EACH(i, N) pack.at[i] = T(values[i]);
#ifdef __CUDA_ARCH__
  if constexpr (sizeof(pack) % 16 == 0) {  // the compiler splits some plain stores into four
    uint4 words[sizeof(pack) / 16];
    memcpy(words, &pack, sizeof(pack));
    EACH(n, sizeof(pack) / 16) __stwb(reinterpret_cast<uint4*>(address) + n, words[n]);
    return;
  }
#endif
  *reinterpret_cast<Pack<T, N>*>(address) = pack;
}

// Division of numbers below 2**31 by a multiplication and a shift.
struct Divider {
  int64 divisor, magic, shift;

  // Leaves the quotient in `n`, and returns the remainder.
  DEVICE uint32 split(uint32& n) const {
    const uint32 quotient = (__umulhi(n, uint32(magic)) + n) >> uint32(shift);
    const uint32 remainder = n - quotient * uint32(divisor);
    n = quotient;
    return remainder;
  }
};
