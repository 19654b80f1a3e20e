// The gradient of a maximum over narrow windows, where channels cannot be read in packs.
//
// A cell that searched its windows would mostly find other winners. So this goes the other way:
// each window adds its gradient to the cell that won, in a tile of the result that the block keeps
// in shared memory. A thread has GROUPS groups of DEPTH x ROWS x COLUMNS neighbouring windows, at
// least as many on each axis as lie over one cell. In each turn it adds one window of each group,
// so the windows of a turn are too far apart to share a cell. If windows share any (OVERLAPS), a
// barrier ends the turn. So no atomics are needed, and every run gives the same bits.
//
// A tile is one stretch of up to TILE elements, written in 16-byte stores whatever its shape. It
// has a part of the axis ALONG, all of the axes after it, and one position on those before it. A
// block takes RUN tiles that differ only in their planes, and works out its offsets once.

struct TileArguments : WindowArguments {
  int64 step;         // a tile has this many planes, or the cells in which as many windows start
  Divider groups[4];  // how many there are on each spatial axis, and on that of the channels
};

constexpr uint32 PACK = 16 / sizeof(Target);
constexpr uint32 PACKS = TILE / PACK / THREADS;  // for each thread
constexpr uint32 OUTSIDE = 1u << 31;             // an offset that no winner brings into the tile

#define EACH_WINDOW EACH(s, DEPTH) EACH(t, ROWS) EACH(u, COLUMNS)

struct Range {
  uint32 first, stop;
};

// The tile's cells on the axis ALONG. Together, the tiles hold the gaps between windows too.
DEVICE Range cells_of_tile(const TileArguments& p, Position tile, int axis) {
  const uint32 first = tile.on[axis] * uint32(p.step), stop = first + uint32(p.step);
  const AxisMap& map = p.axes[axis];
  return {
      first ? origin_of(p, tile, axis, first) : 0,
      stop < uint32(map.sources) ? origin_of(p, tile, axis, stop) : uint32(map.targets),
  };
}

// The windows from the start of a thread's group to the last that reaches into the tile. This
// takes the group's position on the axis off `n`.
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

// For each window of a group, its offset, and that of its first cell in the tile.
struct Group {
  uint32 sources[DEPTH][ROWS][COLUMNS], cells[DEPTH][ROWS][COLUMNS];
  uint32 planes;  // the group exists in a tile that starts fewer planes after the block's first
};

// Group `n` of the tile, which starts at offset `start`. Window 0 stands in for any that is missing.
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
      at.on[axis] = LOCAL ? origin_of(p, at, axis, windows[axis]) : 0;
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
  __shared__ uint32 winner_offsets[256];  // from a window's first cell, for each LOCAL winner
  EACH(n, PACKS) packs[n * THREADS + threadIdx.x] = {};
  EACH(n, 256 / THREADS) if (const uint32 winner = n * THREADS + threadIdx.x; LOCAL) {
    winner_offsets[winner] = target_offset(p, local_position(p, winner));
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
      const uint32 offset = LOCAL ? winner_offsets[winner] : winner * uint32(p.channels);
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
