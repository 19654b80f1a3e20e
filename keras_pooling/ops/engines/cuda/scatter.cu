// The gradient of a maximum over narrow windows, where channels cannot be read in packs.
//
// If each cell searched the windows that hold it, it would mostly find that other cells had won. So
// here each window adds its gradient to the cell that won, in a tile of the result that the block
// keeps in shared memory.
//
// A thread has GROUPS groups of DEPTH x ROWS x COLUMNS neighbouring windows. On each axis, a group
// has at least as many windows as can hold one cell. The threads work in turns, and in each turn
// add one window of each group, so the windows of a turn are too far apart to share a cell. If any
// windows share cells (OVERLAPS), a barrier ends each turn. So no atomics are needed, and every run
// gives the same bits.
//
// A tile is a contiguous range of up to TILE elements, and is written in 16-byte stores whatever
// its shape. It covers a part of the axis ALONG, the whole of each later axis, and one position on
// each earlier axis. A block takes RUN tiles that differ only in their planes, and computes its
// offsets once.

struct TileArguments : WindowArguments {
  // A tile has `step` planes or, if ALONG is a spatial axis, the cells in which `step` windows
  // start.
  int64 step;
  // The number of groups on each spatial axis, and on the channel axis.
  Divider groups[4];
};

constexpr uint32 PACK = 16 / sizeof(Target);
constexpr uint32 PACKS = TILE / PACK / THREADS;  // for each thread
constexpr uint32 OUTSIDE = 1u << 31;             // stays outside the tile when any winner is added

#define EACH_WINDOW EACH(s, DEPTH) EACH(t, ROWS) EACH(u, COLUMNS)

struct Range {
  uint32 first, stop;
};

// The tile's cells on the axis ALONG. The tiles also cover the cells that lie in no window.
DEVICE Range cells_of_tile(const TileArguments& p, Position tile, int axis) {
  const uint32 first = tile.on[axis] * uint32(p.step), stop = first + uint32(p.step);
  const AxisMap& map = p.axes[axis];
  return {
      first ? origin_of(p, tile, axis, first) : 0,
      stop < uint32(map.sources) ? origin_of(p, tile, axis, stop) : uint32(map.targets),
  };
}

// The windows from the first of a thread's group to the last that reaches into the tile. On an axis
// after ALONG, this also divides `n` by the axis's number of groups, and the remainder is the
// group's position.
DEVICE Range windows_of_group(const TileArguments& p, Position tile, int axis, uint32& n) {
  const uint32 size = axis == 0 ? DEPTH : axis == 1 ? ROWS : COLUMNS;
  const uint32 all = uint32(p.axes[axis].sources);
  if (!is_pooled(axis)) return {0, 1};
  if (axis > ALONG) return {p.groups[axis].split(n) * size, all};
  if (axis < ALONG) {
    const Sources over = sources_of(p, tile, axis);
    return {over.first, over.first + over.count};
  }
  const uint32 first = tile.on[axis] * uint32(p.step), stop = first + uint32(p.step);
  const uint32 earlier = uint32(p.axes[axis].window_size) - 1;
  return {(first > earlier ? first - earlier : 0) + n * size, stop < all ? stop : all};
}

// For each window of a group: its offset in the source, and its first cell's offset in the tile.
struct Group {
  uint32 sources[DEPTH][ROWS][COLUMNS], cells[DEPTH][ROWS][COLUMNS];
  // The group exists only in tiles that start fewer than this many planes after the block's first.
  uint32 planes;
};

// Group `n` of the tile that starts at offset `start`. A missing window reads window 0 instead.
DEVICE Group group_of(const TileArguments& p, Position tile, uint32 start, uint32 n) {
  Position at = tile;
  Range ranges[3];
  at.channel = p.groups[3].split(n);
  EACH(back, 3) ranges[2 - back] = windows_of_group(p, tile, 2 - back, n);
  bool works = ALONG != PLANES || (n < uint32(p.step) && (at.plane += n) < uint32(p.planes));
  EACH(axis, 3) if (axis == ALONG) works = ranges[axis].first < ranges[axis].stop;
  Group made;
  made.planes = opaque(works ? uint32(p.planes) - at.plane : 0);
  EACH_WINDOW {
    const uint32 numbers[3] = {uint32(s), uint32(t), uint32(u)};
    uint32 windows[3];
    bool exists = true;
    EACH(axis, 3) {
      const uint32 window = ranges[axis].first + numbers[axis];
      exists &= window < ranges[axis].stop;
      windows[axis] = window < ranges[axis].stop ? window : 0;
      at.on[axis] = WINNERS_ARE_OFFSETS ? origin_of(p, at, axis, windows[axis]) : 0;
    }
    made.sources[s][t][u] = opaque(source_offset(p, at, windows[0], windows[1], windows[2]));
    made.cells[s][t][u] = opaque(exists ? target_offset(p, at) - start : OUTSIDE);
  }
  return made;
}

struct Gradients {
  Source values[DEPTH][ROWS][COLUMNS];
  uint32 winners[DEPTH][ROWS][COLUMNS];
};

// Writes elements `first` to `stop` of the tile, and zeroes them. `target` is aligned to a pack.
DEVICE void flush(Pack<Work, PACK>* packs, Target* target, uint32 first, uint32 stop) {
  Target* const own = advanced(target, threadIdx.x * PACK);
  EACH(n, PACKS) {
    const uint32 pack = n * THREADS + threadIdx.x;
    if ((n || pack * PACK >= first) && (pack + 1) * PACK <= stop) {
      const Pack<Work, PACK> sums = packs[pack];
      packs[pack] = {};
      store(own + n * THREADS * PACK, sums.at);
    }
  }
  if (threadIdx.x >= 2 * PACK) return;
  // The first pack and the last may be partly outside, and go element by element.
  const bool is_head = threadIdx.x < PACK;
  const uint32 pack = is_head ? 0 : stop / PACK, lane = threadIdx.x % PACK, at = pack * PACK + lane;
  if (at >= first && at < stop && (!is_head || (first && stop >= PACK))) {
    target[at] = Target(packs[pack].at[lane]);
    packs[pack].at[lane] = 0;
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS) entry(const TileArguments p) {
  __shared__ Pack<Work, PACK> packs[TILE / PACK];
  __shared__ uint32 winner_offsets[256];  // from a window's first cell, for each value of a winner
  EACH(n, PACKS) packs[n * THREADS + threadIdx.x] = {};
  EACH(n, 256 / THREADS) if (const uint32 winner = n * THREADS + threadIdx.x; WINNERS_ARE_OFFSETS) {
    winner_offsets[winner] = target_offset(p, position_in_window(p, winner));
  }

  Position tile = locate(p, blockIdx.x);
  const uint32 planes_in_tile = ALONG == PLANES ? uint32(p.step) : 1;
  tile.plane *= planes_in_tile * RUN;
  const uint32 planes = uint32(p.planes) - tile.plane;
  Position corner = tile, length = {0, ALONG == PLANES ? planes_in_tile : 0};
  EACH(axis, 3) if (axis == ALONG) {
    const Range cells = cells_of_tile(p, tile, axis);
    corner.on[axis] = cells.first, length.on[axis] = cells.stop - cells.first;
  }
  const uint32 start = target_offset(p, corner);
  uint32 size = target_offset(p, length);
  Group groups[GROUPS];
  EACH(g, GROUPS) groups[g] = group_of(p, tile, start, g * THREADS + threadIdx.x);

  const Source* values = p.source;
  const Winner* winners = p.source_winners;
  Target* target = p.target + start;
  Gradients loaded[RUN][GROUPS] = {};
  EACH(step, RUN + 1) {  // each tile's gradients are loaded while the one before is worked on
    EACH(g, GROUPS) if (step < RUN && step * planes_in_tile < groups[g].planes) EACH_WINDOW {
      loaded[step][g].winners[s][t][u] = winners[groups[g].sources[s][t][u]];
      loaded[step][g].values[s][t][u] = values[groups[g].sources[s][t][u]];
    }
    values = advanced(values, planes_in_tile * uint32(p.source_pitch));
    winners = advanced(winners, planes_in_tile * uint32(p.source_pitch));
    if (step == 0) continue;

    const uint32 r = step - 1, done = r * planes_in_tile;
    if (done >= planes) return;
    if (planes - done < planes_in_tile) size = (planes - done) * uint32(p.target_pitch);
    const uint32 shift = uint32(uint64(target) / sizeof(Target) % PACK);
    Work* const sums = reinterpret_cast<Work*>(packs) + shift;
    __syncthreads();
    uint32 cells[GROUPS][DEPTH][ROWS][COLUMNS];
    EACH(g, GROUPS) EACH_WINDOW {
      const uint32 winner = loaded[r][g].winners[s][t][u];
      const uint32 offset =
          WINNERS_ARE_OFFSETS ? winner_offsets[winner] : winner * uint32(p.channels);
      cells[g][s][t][u] = groups[g].cells[s][t][u] + offset;
    }
    EACH_WINDOW {
      EACH(g, GROUPS) {
        const uint32 cell = cells[g][s][t][u], limit = done < groups[g].planes ? size : 0;
        const Work x = Work(loaded[r][g].values[s][t][u]);
        if (cell < limit) sums[cell] = OVERLAPS ? sums[cell] + x : x;
      }
      if (OVERLAPS) __syncthreads();
    }
    if (!OVERLAPS) __syncthreads();
    flush(packs, target - shift, shift, shift + size);
    target += planes_in_tile * uint32(p.target_pitch);
  }
}
