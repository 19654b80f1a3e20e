// Extrema, sums and their gradients, for targets with at most DEPTH x ROWS x COLUMNS sources.
//
// Full memory bandwidth needs few instructions per byte, and many loads in flight. So:
//
// - All loops are unrolled, and a short window repeats its first source in place of a branch.
// - A thread has LANES channels of RUN targets, which are neighbours on the axis ALONG: the planes,
//   or the height where planes are few. It works out once what those targets share.
// - It takes their sources a slice at a time, and starts to load each slice AHEAD steps early.

// Converting 16-bit floats to float32 is slow, so a branch skips the last row if it is a repeat.
constexpr bool SKIPS_LAST_ROW = sizeof(Source) == 2 && LANES == 8 && ROWS > 1;
// Without that branch, if each source is read twice or more (OVERLAPS), only the first column is
// loaded early. That brings in the cache lines of the other columns too, and takes fewer registers.
constexpr int EARLY_COLUMNS = OVERLAPS && RUN > 1 && !SKIPS_LAST_ROW ? 1 : COLUMNS;

// Where one of a thread's targets has its sources.
struct Reach {
  Tap rows[ROWS];
  const Source* values[DEPTH][ROWS];  // the start of each row or, along PLANES, of the plane
  const Winner* winners[DEPTH][ROWS];
  uint32 offsets[DEPTH][ROWS][COLUMNS];  // from those pointers to each source
  Work divisor;

  DEVICE Loaded source(int s, int t, int u) const {
    return read(values[s][t] + offsets[s][t][u], winners[s][t] + offsets[s][t][u]);
  }
};

DEVICE Reach reach_of(
    const WindowArguments& p, Position at, const Tap (&slices)[DEPTH], Sources height,
    const Tap (&columns)[COLUMNS]
) {
  Reach made;
  EACH(t, ROWS) {
    made.rows[t] = tap_of(p, at, 1, height, t);
    if (ALONG == PLANES && RUN > 1) made.rows[t].index = opaque(made.rows[t].index);
    EACH(s, DEPTH) {
      const uint32 row = source_offset(p, at, slices[s].source, made.rows[t].source, 0);
      made.values[s][t] = ALONG == PLANES ? p.source : advanced(p.source, row);
      made.winners[s][t] = ALONG == PLANES ? p.source_winners : advanced(p.source_winners, row);
      EACH(u, COLUMNS) {
        const uint32 column = columns[u].source * uint32(p.channels);
        const uint32 offset = ALONG == PLANES ? row + column : column;
        made.offsets[s][t][u] = ALONG == PLANES && RUN > 1 ? opaque(offset) : offset;
      }
    }
  }
  made.divisor = divisor_of(p, at);
  return made;
}

DEVICE Reach in_next_plane(Reach reach, uint32 pitch) {
  const Source* const values = advanced(reach.values[0][0], pitch);
  const Winner* const winners = advanced(reach.winners[0][0], pitch);
  EACH(s, DEPTH) EACH(t, ROWS) reach.values[s][t] = values, reach.winners[s][t] = winners;
  return reach;
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS) entry(const WindowArguments p) {
  if (thread_number() >= uint32(p.threads)) return;
  Position at[RUN] = {locate(p, thread_number())};
  const uint32 start = (ALONG == PLANES ? at[0].plane : at[0].on[1]) *= RUN;
  const uint32 left = opaque(uint32(ALONG == PLANES ? p.planes : p.axes[1].targets) - start);

  // If the run goes past the end of the axis, the thread reads an earlier target's sources again,
  // and writes nothing for the missing targets.
  const Sources depth = sources_of(p, at[0], 0), width = sources_of(p, at[0], 2);
  Sources heights[RUN];
  EACH(r, (ALONG == PLANES ? 1 : RUN)) {
    at[r] = at[0];
    if (r && r < left) at[r].on[1] += r;
    heights[r] = sources_of(p, at[r], 1);
  }
  Tap slices[DEPTH], columns[COLUMNS];
  EACH(s, DEPTH) slices[s] = tap_of(p, at[0], 0, depth, s);
  EACH(u, COLUMNS) {
    columns[u] = tap_of(p, at[0], 2, width, u);
    if (RUN > 1) columns[u].index = opaque(columns[u].index);
  }
  const uint32 source_pitch = opaque(uint32(p.source_pitch));
  const uint32 row_pitch = uint32(p.axes[2].targets) * uint32(p.channels);
  const uint32 target_pitch = opaque(ALONG == PLANES ? uint32(p.target_pitch) : row_pitch);
  Target* values = p.target + target_offset(p, at[0]);
  Winner* winners = p.target_winners + target_offset(p, at[0]);

  Reach reaches[RUN];
  Loaded loaded[RUN][DEPTH][ROWS][COLUMNS];
  Partial total;
  EACH(step, RUN * DEPTH + AHEAD) {
    if (const int r = step / DEPTH, s = step % DEPTH; r < RUN) {
      if (s == 0 && ALONG == PLANES && r) {
        reaches[r] = in_next_plane(reaches[r - 1], r < left ? source_pitch : 0);
      } else if (s == 0) {
        reaches[r] = reach_of(p, at[r], slices, heights[r], columns);
      }
      EACH(t, ROWS) EACH(u, EARLY_COLUMNS) loaded[r][s][t][u] = reaches[r].source(s, t, u);
    }
    if (step < AHEAD) continue;

    const int r = (step - AHEAD) / DEPTH, s = (step - AHEAD) % DEPTH;
    if (s == 0) total = {};
    if (s == 0 || slices[s].real) {
      EACH(t, ROWS) EACH(u, COLUMNS) {
        if (u >= EARLY_COLUMNS) loaded[r][s][t][u] = reaches[r].source(s, t, u);
      }
      EACH(t, ROWS) {
        const Tap row = reaches[r].rows[t];
        if (SKIPS_LAST_ROW && t == ROWS - 1 && !row.real) break;
        EACH(u, COLUMNS) merge(total, loaded[r][s][t][u], slices[s], row, columns[u], !(s | t | u));
      }
    }
    if (s < DEPTH - 1) continue;

    if (r && r >= left) return;
    if (r) values = advanced(values, target_pitch), winners = advanced(winners, target_pitch);
    write(values, winners, total, reaches[r].divisor);
  }
}
