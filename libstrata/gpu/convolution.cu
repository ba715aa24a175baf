#include "gpu/convolution.h"
#include "gpu/delta.h"

namespace strata::gpu {
namespace {

// A thread takes a channel. The first blocks each compute a chunk, and the rest each write a span's state.
template <int kRows>
__global__ void convolve(Convolution c, Batch batch) {
  const int own = blockIdx.y * blockDim.x + threadIdx.x, index = int(blockIdx.x) - batch.chunk_count;
  const Chunk chunk = batch.chunks[index < 0 ? blockIdx.x : 0];
  const Span span = batch.spans[index < 0 ? chunk.span : index], head = batch.spans[span.chain];
  const Channel channel(c, head, own);
  if (own < c.out.width && index < 0 && chunk.row == head.row) channel.prefetch_state();
  await_inputs();
  if (own >= c.out.width) return;
  if (index >= 0) return channel.keep<(kRows < 4 ? 4 : kRows)>(span, blockIdx.z, gridDim.z);
  const int end = chunk.row + chunk.rows;
  for (int first = chunk.row + blockIdx.z * kRows; first < end; first += gridDim.z * kRows)
    channel.convolve<kRows>(first, end);
}

void launch_convolve(Step& step, const Convolution& c) {
  const bool decoding = step.rows == step.decode_rows;
  dim3 grid(step.batch.chunk_count + step.batch.span_count, divide_up(c.out.width, 256));
  if (decoding) {
    grid.z = divide_up(step.rows, step.batch.chunk_count);
  } else if (int(grid.x * grid.y) < 8 * step.gpu.processors) {  // too few blocks to hide their loads
    grid.z = kChunkRows / 8;
  }
  step.launch(decoding ? convolve<1> : convolve<8>, grid, 256, 0, c, step.batch);
}

}  // namespace

Runner prepare_convolve(const strata_op& op, const Loader& loader) {
  const Convolution c{
      op.in[0], op.out,         loader.widen(op.weights[0]), int(op.weights[0].columns), int(op.step),
      op.flags, op.state_offset};
  if (loader.fused.empty()) return [c](Step& step) { launch_convolve(step, c); };
  return [c, d = delta_of(loader.fused[0], loader)](Step& step) {
    // With more heads than processors, small blocks hide each other's waits. The bits are the same.
    const bool few = step.batch.span_count * d.heads <= step.gpu.processors || step.batch.span_count == 1;
    if (step.rows == step.decode_rows && few) return decode_delta(step, c, d);
    launch_convolve(step, c);
    run_delta(step, d);
  };
}

}  // namespace strata::gpu
