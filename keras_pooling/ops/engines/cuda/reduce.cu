// Extrema, sums and their gradients, for windows of any size. A thread has LANES channels of one
// target.

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS) entry(const WindowArguments p) {
  if (thread_number() >= uint32(p.threads)) return;
  const Position at = locate(p, thread_number());
  const Sources depth = sources_of(p, at, 0), height = sources_of(p, at, 1);
  const Sources width = sources_of(p, at, 2);
  Partial total = {};
#pragma unroll 1
  for (uint32 s = 0; s < depth.count; ++s) {
    const Tap a = tap_of(p, at, 0, depth, s);
#pragma unroll 1
    for (uint32 t = 0; t < height.count; ++t) {
      const Tap b = tap_of(p, at, 1, height, t);
#pragma unroll 4
      for (uint32 u = 0; u < width.count; ++u) {
        const Tap c = tap_of(p, at, 2, width, u);
        const Offset source = source_offset(p, at, a.source, b.source, c.source);
        merge(total, read(p.source + source, p.source_winners + source), a, b, c, !(s | t | u));
      }
    }
  }
  const Offset target = target_offset(p, at);
  write(p.target + target, p.target_winners + target, total, divisor_of(p, at));
}
