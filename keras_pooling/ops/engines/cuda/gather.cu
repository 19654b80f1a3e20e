// Gather: each thread reads the cell that won its window. A winner out of range gives zero.

extern "C" __global__ void __launch_bounds__(THREADS) entry(const WindowArguments p) {
  if (thread_number() >= p.threads) return;
  const Position at = locate(p);
  const Offset channels = Offset(p.channels);
  const Offset window = row_offset<true>(p, at, at.i, at.j) + at.k * channels;
  int64 cell = p.source_winners[window];
  if (p.local) {
    uint32 i = uint32(cell), j = p.axes[0].index_stride.split(i);
    const uint32 k = p.axes[1].index_stride.split(j);
    cell = (int64(i) + origin<0>(p, at, at.i)) * p.axes[1].sources + j + origin<1>(p, at, at.j);
    cell = cell * p.axes[2].sources + k + origin<2>(p, at, at.k);
  }
  Target value = {};
  if (cell >= 0 && cell < p.axes[0].sources * p.axes[1].sources * p.axes[2].sources) {
    value = p.source[row_offset<false>(p, at, 0, 0) + Offset(cell) * channels];
  }
  p.target[window] = value;
}
