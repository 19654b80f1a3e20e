// Draws fractional windows, bit for bit as `geometry/sampler.py` does.
//
// A block draws one axis of one sample, THREADS windows at a time.

struct DrawnAxis {
  int32* runtime_table;     // for each sample, the windows' starts and then their counts
  int32* transposed_table;  // if wanted, each cell's first window and then their counts
  int64 cells, windows;
  // If nonzero, all windows have this width and start at the drawn edges. If 0, each window lies
  // between two edges.
  int64 width;
};

struct Draws {
  const int32* seeds;  // for each sample: the seed, the draw and, with `per_sample`, its number
  // These are used if `seeds` is null. The samples are then numbered from 0.
  int64 seed, draw;
  int64 pseudo_random, overlapping, per_sample, rank;
  DrawnAxis axes[3];
};

constexpr uint32 WORD = 0x7FFFFFFF;
constexpr uint32 FIRST_SAMPLE = 3;

DEVICE uint32 mix(uint32 x) {
  x = x * (2 * x + 1) & WORD;
  return (x & 0xFFFF) << 15 | x >> 16;
}

DEVICE uint32 scramble(uint32 x, uint32 key) {
  x = mix(mix(x + key + 0x3504F333) + key + 0x5DB3D742);
  return mix(mix(x + key + 0x1E3779B9) + key + 0x52A7FA9D);
}

// A number that `wanted` of the windows' ranks lie below, by bisection. No two ranks are equal.
DEVICE uint32 threshold_for(int64 wanted, int64 windows, uint32 key) {
  uint32 low = 0, high = WORD + 1, threshold = 0;
  for (int64 under = 0; under != wanted;) {
    if (under < wanted) low = threshold; else high = threshold;
    threshold = low + (high - low) / 2;
    under = 0;
    for (int64 first = 0; first < windows; first += THREADS) {
      const int64 i = first + threadIdx.x;
      under += __syncthreads_count(i < windows && scramble(uint32(i), key) < threshold);
    }
  }
  return threshold;
}

extern "C" __global__ void __launch_bounds__(THREADS) entry(const Draws p) {
  __shared__ bool is_wide[THREADS];
  const uint32 a = blockIdx.x % uint32(p.rank);
  const int64 sample = blockIdx.x / uint32(p.rank);
  const DrawnAxis axis = a == 0 ? p.axes[0] : a == 1 ? p.axes[1] : p.axes[2];
  const int64 row = sample * (2 + p.per_sample);
  uint32 key = scramble(p.seeds ? p.seeds[row] : p.seed, 0);
  key = scramble(p.seeds ? p.seeds[row + 1] : p.draw, key);
  if (p.per_sample) key = scramble((p.seeds ? p.seeds[row + 2] : sample) + FIRST_SAMPLE, key);
  key = scramble(a, key);

  // The edges cut `n` cells into `m` regions.
  const int64 n = axis.cells - axis.width, m = axis.windows - (axis.width > 0);
  int32* const starts = axis.runtime_table + 2 * sample * axis.windows;
  int32* const counts = starts + axis.windows;
  if (axis.width && threadIdx.x == 0) starts[m] = int32(n), counts[m] = int32(axis.width);
  if (m == 0) return;

  const int64 narrow = n / m, wide = n % m;
  const int64 phase = scramble(key, key) % (2 * wide > m ? 2 * m - wide : m + wide);
  const uint32 threshold = p.pseudo_random ? 0 : threshold_for(wide, m, key);
  int64 wide_so_far = 0;
  for (int64 first = 0; first < m; first += THREADS) {
    const int64 i = first + threadIdx.x;
    int64 start, end;
    if (p.pseudo_random) {
      start = i ? (n * i + phase) / m : 0;
      end = (n * (i + 1) + phase) / m;
    } else {
      is_wide[threadIdx.x] = i < m && scramble(uint32(i), key) < threshold;
      __syncthreads();
      start = narrow * i + wide_so_far;
      for (uint32 before = 0; before < threadIdx.x; ++before) start += is_wide[before];
      end = start + narrow + is_wide[threadIdx.x];
      wide_so_far += __syncthreads_count(is_wide[threadIdx.x]);
    }
    if (i < m) {
      for (int64 cell = start; axis.transposed_table && cell < end && cell < n; ++cell) {
        const bool shared = p.overlapping && cell == start && i > 0;
        axis.transposed_table[2 * sample * n + cell] = int32(i - shared);
        axis.transposed_table[(2 * sample + 1) * n + cell] = 1 + shared;
      }
      end += p.overlapping;
      starts[i] = int32(start);
      counts[i] = int32(axis.width ? axis.width : (end < n ? end : n) - start);
    }
  }
}
