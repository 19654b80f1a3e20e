// Gather: each thread reads the cell that won its window. A winner out of range gives zero.

extern "C" __global__ void __launch_bounds__(THREADS) entry(const WindowArguments p) {
  if (thread_number() >= p.threads) return;
  const Position at = locate(p, thread_number());
  const Offset window = target_offset(p, at);
  int64 cell = p.source_winners[window];
  if (WINNERS_ARE_OFFSETS) {
    const Position inside = position_in_window(p, uint32(cell));
    cell = 0;
    EACH(axis, 3) {
      cell = cell * p.axes[axis].sources + origin_of(p, at, axis, at.on[axis]) + inside.on[axis];
    }
  }
  Target value = {};
  if (cell >= 0 && cell < p.axes[0].sources * p.axes[1].sources * p.axes[2].sources) {
    value = p.source[source_offset(p, at, 0, 0, 0) + Offset(cell) * Offset(p.channels)];
  }
  p.target[window] = value;
}
