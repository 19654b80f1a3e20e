// Transposes a table that only the device knows: for each cell, the windows that hold it.

struct Transposition {
  const int32* table;  // for each sample, the windows' starts and then their counts
  // With no table: how far windows reach to either side of cell `window * ratio >> 31`.
  const int32* displacements;
  int64 ratio;
  int32* transposed_table;
  int64 windows, threads, first_sample;
  Divider cells;
};

// How many windows end before `cell` or, with STARTS, start at or before it.
template <bool STARTS>
DEVICE int32 passed(const Transposition& p, int64 sample, int64 cell) {
  int32 low = 0, high = int32(p.windows);
  while (low < high) {
    const int32 i = low + (high - low) / 2;
    int64 edge;
    if (p.table) {
      const int32* entry = p.table + 2 * sample * p.windows + i;
      edge = int64(entry[0]) + (STARTS ? 0 : entry[p.windows]);
    } else {
      const int64 reach = p.displacements[STARTS ? 0 : 1];
      edge = (i * p.ratio >> 31) + (STARTS ? -reach : reach + 1);
    }
    if (edge <= cell) low = i + 1; else high = i;
  }
  return low;
}

extern "C" __global__ void __launch_bounds__(THREADS) entry(const Transposition p) {
  uint32 n = blockIdx.x * blockDim.x + threadIdx.x;
  if (n >= p.threads) return;
  const int64 cell = p.cells.split(n), sample = p.first_sample + n;
  const int32 first = passed<false>(p, sample, cell), stop = passed<true>(p, sample, cell);
  int32* entry = p.transposed_table + 2 * sample * p.cells.divisor + cell;
  entry[0] = first < stop ? first : 0;
  entry[p.cells.divisor] = first < stop ? stop - first : 0;
}
