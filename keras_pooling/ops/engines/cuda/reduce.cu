// Extrema, sums and their gradients. Each thread reads the sources of its own targets in a fixed
// order, so there are no atomics and every run gives the same bits.
//
// A thread has LANES channels of one target or, where channels cannot be packed, RUN targets.
// ROWS and COLUMNS bound a small window, whose loops are then unrolled; 0 means any size.

constexpr bool SMALLEST = OP == Op::min || OP == Op::nanmin;
constexpr bool SKIPS_NANS = OP == Op::nanmax || OP == Op::nanmin;
constexpr bool SELECTS = OP == Op::max || OP == Op::min || SKIPS_NANS;
constexpr uint32 LOSING_INFINITY = SMALLEST ? 0x7F800000 : 0xFF800000;
constexpr bool BACKWARD = OP == Op::sum_transpose || OP == Op::scatter_add;

struct Taps {
  int32 first, count;
};

struct Partial {
  Work values[LANES];
  Index indices[LANES];
};

template <int AXIS>
DEVICE Taps taps(const WindowArguments& p, const Position& at, int32 target) {
  if (AXIS < 3 - RANK) return {0, 1};
  const AxisMap& axis = p.axes[AXIS];
  const int32* entry = axis.table + at.sample * Offset(axis.table_pitch) + target;
  return {entry[0], entry[axis.targets]};
}

// Past the last source it repeats one, so that unrolled loads need no branch and can overlap.
template <int AXIS, int BOUND>
DEVICE int32 source_of(const WindowArguments& p, Taps all, int32 tap) {
  return all.first + (BOUND && tap >= all.count ? 0 : tap) * int32(p.axes[AXIS].dilation);
}

template <int AXIS>
DEVICE Index index_of(
    const WindowArguments& p, const Position& at, Taps all, int32 source, int32 target
) {
  if (AXIS < 3 - RANK) return 0;
  int32 cell = BACKWARD ? target : source;
  if (p.local) cell -= BACKWARD ? origin<AXIS>(p, at, source) : all.first;
  return Index(cell) * Index(p.axes[AXIS].index_stride.divisor);
}

template <int AXIS>
DEVICE Work divisor_of(const WindowArguments& p, const Position& at, int32 window) {
  if (AXIS < 3 - RANK) return 1;
  if (p.divisor) return AXIS == 2 ? Work(p.divisor) : Work(1);
  const AxisMap& axis = p.axes[AXIS];
  return Work(axis.divisors[at.sample * Offset(axis.window_pitch) + window]);
}

DEVICE void merge(
    const WindowArguments& p, Partial& total, Offset offset, Index index, Work divisor,
    bool first, bool real
) {
  // Backward, about half the taps of an unrolled window are repeats, and most windows have another
  // winner. Loads that could add nothing are predicated off.
  Pack<Source, LANES> values = {};
  Pack<Winner, LANES> winners = {};
  const bool counts = real || !BACKWARD;
  if (READS_WINNERS && counts) winners = load<LANES>(p.source_winners + offset);
  const bool lost = OP == Op::scatter_add && LANES == 1 && Index(winners.at[0]) != index;
  if (counts && !lost) values = load<LANES>(p.source + offset);
  const Work weight = OP == Op::sum_transpose ? Work(1) / divisor : Work(1);
#pragma unroll
  for (int lane = 0; lane < LANES; ++lane) {
    Work x = Work(values.at[lane]);
    Work& y = total.values[lane];
    if (SELECTS) {
      // A repeated source cannot beat itself, so `real` does not matter here.
      if (SKIPS_NANS && x != x) x = Work(__uint_as_float(LOSING_INFINITY));
      const bool better = SMALLEST ? greater(y, x) : greater(x, y);
      const bool wins = first | better | ((x != x) & (y == y));
      y = wins ? x : y;
      total.indices[lane] = wins ? Index(index + winners.at[lane]) : total.indices[lane];
    } else if (real & (OP != Op::scatter_add || Index(winners.at[lane]) == index)) {
      y += OP == Op::sum_transpose ? x * weight : x;
    }
  }
}

// Two resident blocks leave a thread 128 registers, too few for the widest variants.
constexpr int BLOCKS = sizeof(Offset) == 8 || sizeof(Work) == 8 || LANES == 16 ? 1 : 2;

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS) entry(const WindowArguments p) {
  if (thread_number() >= p.threads) return;
  const Position at = locate(p);
  const Taps depth = taps<0>(p, at, at.i), height = taps<1>(p, at, at.j);
  const int32 width = int32(p.axes[2].targets), pitch = int32(p.run_pitch);
  int32 k[RUN];
  Taps length[RUN];
  Partial totals[RUN] = {};
#pragma unroll
  for (int r = 0; r < RUN; ++r) {  // a run that passes the row's end repeats its first target
    k[r] = r * pitch < width - at.k ? at.k + r * pitch : at.k;
    length[r] = taps<2>(p, at, k[r]);
  }
#pragma unroll 1
  for (int32 s = 0; s < depth.count; ++s) {
    const int32 u = source_of<0, 0>(p, depth, s);
#pragma unroll(ROWS ? ROWS : 1)
    for (int32 t = 0; t < (ROWS ? ROWS : height.count); ++t) {
      const int32 v = source_of<1, ROWS>(p, height, t);
      const Offset row = row_offset<false>(p, at, u, v);
      const Index index = index_of<0>(p, at, depth, u, at.i) + index_of<1>(p, at, height, v, at.j);
      const Work area =
          OP == Op::sum_transpose ? divisor_of<0>(p, at, u) * divisor_of<1>(p, at, v) : 1;
#pragma unroll
      for (int r = 0; r < RUN; ++r) {
#pragma unroll(COLUMNS ? COLUMNS : 4)
        for (int32 c = 0; c < (COLUMNS ? COLUMNS : length[r].count); ++c) {
          const int32 w = source_of<2, COLUMNS>(p, length[r], c);
          merge(
              p, totals[r], row + w * Offset(p.channels),
              index + index_of<2>(p, at, length[r], w, k[r]),
              OP == Op::sum_transpose ? area * divisor_of<2>(p, at, w) : 1,
              (s | t | c) == 0, t < height.count && c < length[r].count
          );
        }
      }
    }
  }
  const Offset row = row_offset<true>(p, at, at.i, at.j);
#pragma unroll
  for (int r = 0; r < RUN; ++r) {
    if (r > 0 && k[r] == at.k) break;
    if (OP == Op::sum) {
      const Work divisor =
          divisor_of<0>(p, at, at.i) * divisor_of<1>(p, at, at.j) * divisor_of<2>(p, at, k[r]);
#pragma unroll
      for (int lane = 0; lane < LANES; ++lane) totals[r].values[lane] /= divisor;
    }
    const Offset offset = row + k[r] * Offset(p.channels);
    store(p.target + offset, totals[r].values);
    if (WRITES_WINNERS) store(p.target_winners + offset, totals[r].indices);
  }
}
