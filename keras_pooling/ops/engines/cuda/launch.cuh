// The one argument of the kernels that visit every target. `records.py` has its twin.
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
  int64 dilation;  // the distance between two sources of a target
  int64 window_size;      // no target has more sources
  int64 ratio;     // of cells to windows, with 31 binary places
  Divider index_stride;  // how much an index grows with each cell of this axis
};

struct WindowArguments {
  const Source* source;
  const Winner* source_winners;
  Target* target;
  Winner* target_winners;
  AxisMap axes[3];
  int64 planes, channels;
  int64 local;     // whether indices count from each window's first cell
  int64 divisor;   // of every sum, or 0 for the tables' divisors
  int64 run_pitch; // a thread's RUN targets are this far apart in their row
  int64 threads;
  int64 first[6];  // the box of (sample, plane, i, j, k, channel) that this launch transposed_table
  Divider extent[6];
};

struct Position {
  Offset sample, plane, channel;
  int32 i, j, k;
};

DEVICE uint32 thread_number() { return blockIdx.x * blockDim.x + threadIdx.x; }

// Neighbouring threads get neighbouring targets, whatever the layout.
DEVICE Position locate(const WindowArguments& p) {
  uint32 n = thread_number();
  Position at;
  at.channel = (Offset(p.first[5]) + p.extent[5].split(n)) * LANES;
  at.k = int32(p.first[4]) + p.extent[4].split(n);
  at.j = RANK > 1 ? int32(p.first[3]) + p.extent[3].split(n) : 0;
  at.i = RANK > 2 ? int32(p.first[2]) + p.extent[2].split(n) : 0;
  at.plane = Offset(p.first[1]) + p.extent[1].split(n);
  at.sample = Offset(p.first[0]) + n;
  at.plane += at.sample * Offset(p.planes);
  return at;
}

// The offset of element (i, j, 0, channel) among the sources, or among the targets.
template <bool TARGETS>
DEVICE Offset row_offset(const WindowArguments& p, const Position& at, int32 i, int32 j) {
  const AxisMap &a = p.axes[0], &b = p.axes[1], &c = p.axes[2];
  Offset row = at.plane;
  if (RANK > 2) row = row * Offset(TARGETS ? a.targets : a.sources) + i;
  if (RANK > 1) row = row * Offset(TARGETS ? b.targets : b.sources) + j;
  return row * Offset(TARGETS ? c.targets : c.sources) * Offset(p.channels) + at.channel;
}

template <int AXIS>
DEVICE int32 origin(const WindowArguments& p, const Position& at, int32 window) {
  const AxisMap& axis = p.axes[AXIS];
  return AXIS < 3 - RANK ? 0 : axis.origins[at.sample * Offset(axis.window_pitch) + window];
}
