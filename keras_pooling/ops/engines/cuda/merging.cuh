// How `narrow.cu` and `reduce.cu` merge the sources of a target. They take them in row-major
// order, with no atomics, so every run gives the same bits.

constexpr bool SMALLEST = OP == Op::min || OP == Op::nanmin;
constexpr bool SKIPS_NANS = OP == Op::nanmax || OP == Op::nanmin;
constexpr bool SELECTS = OP == Op::max || OP == Op::min || SKIPS_NANS;
constexpr bool BACKWARD = OP == Op::sum_transpose || OP == Op::scatter_add;
// Whether one-byte winners are read, and compared, four at a time.
constexpr bool IN_WORDS = OP == Op::scatter_add && WINNERS_ARE_OFFSETS && LANES >= 4;

// One source of a target, on one axis.
struct Tap {
  uint32 source;
  bool real;    // false for a repeat of the first source, which fills an unrolled loop
  Index index;  // this axis's contribution to the cell's index as a winner
  Work weight;  // this axis's factor in the gradient of an average
};

DEVICE Tap tap_of(const WindowArguments& p, Position at, int axis, Sources all, uint32 number) {
  if (!is_pooled(axis)) return {0, true, 0, 1};
  const AxisMap& map = p.axes[axis];
  const bool real = number < all.count || (!BACKWARD && number == 0);
  const uint32 distance = number * (DILATED ? uint32(map.dilation) : 1);
  const uint32 source = all.first + (real ? distance : 0);
  const uint32 cell =
      BACKWARD ? at.on[axis] - (WINNERS_ARE_OFFSETS ? origin_of(p, at, axis, source) : 0)
               : distance + (WINNERS_ARE_OFFSETS ? 0 : all.first);
  const Work weight = OP == Op::sum_transpose ? Work(1) / divisor_of(p, at, axis, source) : 1;
  return {source, real, Index(cell) * Index(map.index_stride.divisor), weight};
}

// The values and winners of LANES channels at one source.
struct Loaded {
  Pack<Source, LANES> values;
  Pack<Winner, LANES> winners;
  Pack<uint32, (LANES + 3) / 4> words;  // the winners, with IN_WORDS
};

DEVICE Loaded read(const Source* values, const Winner* winners) {
  Loaded made = {load<LANES>(values)};
  if (IN_WORDS) made.words = load<(LANES + 3) / 4>(reinterpret_cast<const uint32*>(winners));
  if (READS_WINNERS && !IN_WORDS) made.winners = load<LANES>(winners);
  return made;
}

// The results so far for LANES channels, and the index of each maximum.
struct Partial {
  Work values[LANES];
  Index indices[LANES];
};

template <class T, class I>
DEVICE void keep_better(T& best, I& best_index, T x, I index) {
  // NaN beats every number or, if it is skipped, loses to every number.
  const bool wins_by_nan = SKIPS_NANS ? x == x && best != best : x != x && best == best;
  const bool wins = wins_by_nan | (SMALLEST ? greater(best, x) : greater(x, best));
  best_index = wins ? index : best_index;
  best = wins ? x : best;
}

template <class T>
DEVICE void add_if_zero(uint32 bits, T& total, T x) {
  if (bits == 0) total += x;
}

#ifdef __CUDA_ARCH__
// float32 overloads of `keep_better` and `add_if_zero`, with fewer instructions than the compiler
// generates.
#define KEEP_IF(comparison)                                                                \
  asm("{ .reg .pred p; " comparison " selp.f32 %0, %2, %0, p; selp.b32 %1, %3, %1, p; }" \
      : "+f"(best), "+r"(best_index)                                                       \
      : "f"(x), "r"(index))

DEVICE void keep_better(float& best, uint32& best_index, float x, uint32 index) {
  if (OP == Op::max) KEEP_IF("setp.num.f32 p, %0, %0; @p setp.gtu.f32 p, %2, %0;");
  if (OP == Op::min) KEEP_IF("setp.num.f32 p, %0, %0; @p setp.ltu.f32 p, %2, %0;");
  if (OP == Op::nanmax) KEEP_IF("setp.num.f32 p, %2, %2; @p setp.gtu.f32 p, %2, %0;");
  if (OP == Op::nanmin) KEEP_IF("setp.num.f32 p, %2, %2; @p setp.ltu.f32 p, %2, %0;");
}

DEVICE void add_if_zero(uint32 bits, float& total, float x) {
  asm("{ .reg .pred p; setp.eq.u32 p, %2, 0; @p add.f32 %0, %0, %1; }"
      : "+f"(total)
      : "f"(x), "r"(bits));
}
#endif

DEVICE void merge(Partial& total, const Loaded& loaded, Tap a, Tap b, Tap c, bool is_first) {
  const Index index = a.index + b.index + c.index;
  const bool real = a.real & b.real & c.real;
  EACH(lane, LANES) {
    const Work x = Work(loaded.values.at[lane]);
    const Index winner = READS_WINNERS ? Index(loaded.winners.at[lane]) : 0;
    Work& y = total.values[lane];
    if (SELECTS && is_first) {
      y = x;
      total.indices[lane] = index + winner;
    } else if (SELECTS) {  // the comparison is strict, so a repeated source changes nothing
      keep_better(y, total.indices[lane], x, Index(index + winner));
    } else if (IN_WORDS) {
      const uint32 misses = real ? loaded.words.at[lane / 4] ^ uint32(index) * 0x01010101 : ~0u;
      add_if_zero(opaque(misses) & 0xFFu << lane % 4 * 8, y, x);
    } else if (real & (OP != Op::scatter_add || winner == index)) {
      y += OP == Op::sum_transpose ? x * (a.weight * b.weight * c.weight) : x;
    }
  }
}

DEVICE Work divisor_of(const WindowArguments& p, Position at) {
  Work divisor = 1;
  EACH(axis, 3) if (OP == Op::sum) divisor *= divisor_of(p, at, axis, at.on[axis]);
  return divisor;
}

DEVICE void write(Target* values, Winner* winners, Partial total, Work divisor) {
  EACH(lane, LANES) if (OP == Op::sum) total.values[lane] /= divisor;
  store(values, total.values);
  if (WRITES_WINNERS) store(winners, total.indices);
}
