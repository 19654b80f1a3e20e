// The argument of the kernels that visit every target. `records.py` has the same structs.
//
// Forward, targets are windows and sources are cells; backward they swap. A tensor is
// (samples, planes, depth, height, width, channels), of which the last RANK spatial axes exist.

struct AxisMap {
  const int32* table;  // for each sample, every target's first source, then their counts
  int64 table_pitch;
  const int32* origins;   // each window's first cell
  const int32* divisors;  // and its divisor
  int64 window_pitch;
  int64 sources, targets;
  int64 dilation;        // the distance between two sources of a target
  int64 window_size;     // no target has more sources
  int64 ratio;           // cells per window, in fixed point with 31 fractional bits
  Divider index_stride;  // how much an index grows with each cell of this axis
};

struct WindowArguments {
  const Source* source;
  const Winner* source_winners;
  Target* target;
  Winner* target_winners;
  AxisMap axes[3];
  int64 planes, channels;
  int64 source_pitch, target_pitch;  // the elements in a plane
  int64 divisor;                     // with FIXED_DIVISOR, every sum is divided by this
  int64 threads;
  int64 first[6];  // the box of (sample, plane, depth, height, width, channel) of this launch
  Divider extent[6];
};

constexpr int PLANES = -1;  // the number of the planes' axis, which comes before the spatial ones

struct Position {
  Offset sample, plane, channel;
  uint32 on[3];  // the spatial axes
};

DEVICE constexpr bool is_pooled(int axis) { return axis >= 3 - RANK; }

DEVICE uint32 thread_number() { return blockIdx.x * THREADS + threadIdx.x; }

// Returns the coordinate of thread `n` on dimension `side` of the box, and divides `n` by that
// extent. `first` is added only with 64-bit offsets, since no other tensor needs several launches.
DEVICE Offset split(const WindowArguments& p, int side, uint32& n) {
  return (sizeof(Offset) == 8 ? Offset(p.first[side]) : 0) + p.extent[side].split(n);
}

// Finds the target of thread `n`. Consecutive threads get neighbouring targets in any layout.
DEVICE Position locate(const WindowArguments& p, uint32 n) {
  Position at = {};
  at.channel = split(p, 5, n) * LANES;
  EACH(back, RANK) at.on[2 - back] = uint32(split(p, 4 - back, n));
  at.plane = PER_SAMPLE || sizeof(Offset) == 8 ? split(p, 1, n) : n;
  if (PER_SAMPLE) at.sample = (sizeof(Offset) == 8 ? Offset(p.first[0]) : 0) + n;
  return at;
}

// The offset of the position's channel, at a spatial position among the sources or the targets.
template <bool TARGETS>
DEVICE Offset offset_of(const WindowArguments& p, Position at, uint32 i, uint32 j, uint32 k) {
  const AxisMap &a = p.axes[0], &b = p.axes[1], &c = p.axes[2];
  Offset row = at.sample * Offset(p.planes) + at.plane;
  if (RANK > 2) row = row * Offset(TARGETS ? a.targets : a.sources) + i;
  if (RANK > 1) row = row * Offset(TARGETS ? b.targets : b.sources) + j;
  return (row * Offset(TARGETS ? c.targets : c.sources) + k) * Offset(p.channels) + at.channel;
}

DEVICE Offset source_offset(const WindowArguments& p, Position at, uint32 i, uint32 j, uint32 k) {
  return offset_of<false>(p, at, i, j, k);
}

DEVICE Offset target_offset(const WindowArguments& p, Position at) {
  return offset_of<true>(p, at, at.on[0], at.on[1], at.on[2]);
}

// The sources of a target on one axis.
struct Sources {
  uint32 first, count;
};

DEVICE Sources sources_of(const WindowArguments& p, Position at, int axis) {
  if (!is_pooled(axis)) return {0, 1};
  const AxisMap& map = p.axes[axis];
  const Offset entry = at.sample * Offset(map.table_pitch) + at.on[axis];
  return {uint32(map.table[entry]), uint32(map.table[entry + Offset(map.targets)])};
}

DEVICE uint32 origin_of(const WindowArguments& p, Position at, int axis, uint32 window) {
  const AxisMap& map = p.axes[axis];
  return is_pooled(axis) ? map.origins[at.sample * Offset(map.window_pitch) + window] : 0;
}

DEVICE Work divisor_of(const WindowArguments& p, Position at, int axis, uint32 window) {
  if (!is_pooled(axis)) return 1;
  if (FIXED_DIVISOR) return axis == 2 ? Work(p.divisor) : Work(1);
  const AxisMap& map = p.axes[axis];
  return Work(map.divisors[at.sample * Offset(map.window_pitch) + window]);
}

// Splits a winner that is an offset in its window into its coordinates in the window.
DEVICE Position position_in_window(const WindowArguments& p, uint32 winner) {
  Position at = {};
  EACH(axis, 2) if (is_pooled(axis)) {
    at.on[axis] = winner;
    winner = p.axes[axis].index_stride.split(at.on[axis]);
  }
  at.on[2] = winner;
  return at;
}
