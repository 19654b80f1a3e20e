// Finds windows for unpooling, whose indices could point anywhere.
//
// Value `i` of an axis is expected near cell `i * ratio >> 31`. This kernel measures the largest
// distance of any index from that cell, on either side. The two distances bound the values that
// `scatter_add` has to look at for a cell. The result is deterministic despite the atomics, because
// a maximum of integers does not depend on their order.

template <int AXIS>
DEVICE void record(const WindowArguments& p, int64 cell, int32 i) {
  if (!is_pooled(AXIS)) return;
  const int32 displacement = int32(cell - (i * p.axes[AXIS].ratio >> 31));
  int32* bounds = p.target + 2 * AXIS;
  if (-displacement > bounds[0]) atomicMax(bounds, -displacement);
  if (displacement > bounds[1]) atomicMax(bounds + 1, displacement);
}

template <int AXIS>
DEVICE int64 coordinate(const WindowArguments& p, int64& cell) {
  const Divider& index_stride = p.axes[AXIS].index_stride;
  int64 quotient;
  if (sizeof(Offset) == 8) {
    quotient = cell / index_stride.divisor;
  } else {
    uint32 n = uint32(cell);
    index_stride.split(n);
    quotient = n;
  }
  cell -= quotient * index_stride.divisor;
  return quotient;
}

extern "C" __global__ void __launch_bounds__(THREADS) entry(const WindowArguments p) {
  if (thread_number() >= p.threads) return;
  const Position at = locate(p, thread_number());
  int64 cell = p.source_winners[target_offset(p, at)];
  if (cell < 0 || cell >= p.axes[0].sources * p.axes[1].sources * p.axes[2].sources) return;
  record<0>(p, coordinate<0>(p, cell), at.on[0]);
  record<1>(p, coordinate<1>(p, cell), at.on[1]);
  record<2>(p, cell, at.on[2]);
}
