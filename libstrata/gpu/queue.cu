#include <cstring>
#include <utility>

#include "gpu/queue.h"

namespace strata::gpu {
namespace {

constexpr size_t kMostGraphs = 64, kOpsBetweenChecks = 48;

Prepare* preparer(uint32_t kind) {
  switch (kind) {
    case STRATA_OP_EMBED:
      return prepare_embed;
    case STRATA_OP_ANGLES:
      return prepare_angles;
    case STRATA_OP_NORM:
      return prepare_norm;
    case STRATA_OP_PROJECT:
      return prepare_project;
    case STRATA_OP_ROTATE:
      return prepare_rotate;
    case STRATA_OP_CONVOLVE:
      return prepare_convolve;
    case STRATA_OP_SELECT:
      return prepare_select;
    case STRATA_OP_ATTEND:
      return prepare_attend;
    case STRATA_OP_GATED_DELTA:
      return prepare_gated_delta;
    case STRATA_OP_ROUTE:
      return prepare_route;
    case STRATA_OP_EXPERTS:
      return prepare_experts;
    case STRATA_OP_HYPER_WRITE:
      return prepare_hyper_write;
    case STRATA_OP_MATCH_GATE:
      return prepare_match_gate;
    case STRATA_OP_ADD:
    case STRATA_OP_SILU:
    case STRATA_OP_HYPER_MIX:
    case STRATA_OP_GATHER:
    case STRATA_OP_JOIN:
      return prepare_elementwise;
    default:
      return nullptr;  // the n-gram table can be larger than a card, so the host looks its rows up
  }
}

// Reading host memory is slow, so one thread does it now and then for the long kernels to see.
__global__ void watch_abort(const volatile uint32_t* abort, uint32_t* halted) {
  await_inputs();
  if (threadIdx.x == 0) *halted = *abort;
}

}  // namespace

Queue::Queue(int index) : index(index), card(describe_card(index)) {
  check(GPU(StreamCreateWithFlags)(&stream, GPU(StreamNonBlocking)), "starting");
}

Queue::~Queue() { (void)GPU(StreamDestroy)(stream); }

bool Queue::supports(const strata_op& op) {
  if (op.flags & (STRATA_SIGMOID | STRATA_GROUPED) || (op.kind == STRATA_OP_JOIN && op.weights[0].count) ||
      (op.kind == STRATA_OP_ATTEND && !op.in[2].width) || (op.kind == STRATA_OP_SELECT && op.in[2].width))
    return false;
  switch (op.kind) {
    case STRATA_OP_ATTEND:
      return int(op.in[1].width / op.key_heads) <= kWidestHead;
    case STRATA_OP_SELECT:
      return op.in[1].width <= kWidestHead && op.heads <= 32;
    case STRATA_OP_GATED_DELTA:
      return int(op.out.width / op.heads) <= kWidestDeltaHead;
    case STRATA_OP_ROUTE:
      return op.in[0].width <= kMostExperts;
    case STRATA_OP_EXPERTS:
      return op.weights[0].count <= kMostExperts;
    default:
      return preparer(op.kind);
  }
}

void Queue::require_resident(const strata_op& op) {
  std::vector<const void*> slots(3 * op.weights[0].count);
  check(GPU(MemcpyAsync)(slots.data(), op.offload->slots, slots.size() * sizeof(void*),
                         GPU(MemcpyDeviceToHost), stream),
        "loading");
  check(GPU(StreamSynchronize)(stream), "loading");
  if (std::ranges::count(slots, nullptr)) {
    throw Failure(STRATA_OUT_OF_MEMORY,
                  "the model's experts and its context do not all fit on the " + card.name);
  }
}

std::unique_ptr<Run> Queue::prepare(std::span<const strata_op> ops) {
  auto run = std::make_unique<Run>();
  auto widen = [&](const strata_weight& weight) -> const float* {
    if (!weight.count || weight.format == STRATA_F32) return static_cast<const float*>(weight.data);
    run->widened.push_back(heap.owned(size_t(weight.rows) * weight.columns * sizeof(float)));
    float* floats = reinterpret_cast<float*>(run->widened.back().get());
    launch_widen({card, stream, {}, 0, 0, 0, nullptr, false}, weight, floats);
    return floats;
  };
  for (Loader loader{widen, ops}; !loader.following.empty();) {
    const strata_op& op = loader.following[0];
    if (op.offload) require_resident(op);
    loader.absorb();
    run->ops.push_back({preparer(op.kind)(op, loader), (op.flags & STRATA_ON_OUTPUTS) != 0});
  }
  check(GPU(StreamSynchronize)(stream), "loading");
  return run;
}

void Queue::reserve(Buffer& buffer, size_t bytes) {
  if (bytes <= buffer.bytes) return;
  bytes = std::max<size_t>(bytes + bytes / 4, 1 << 20);
  ++epoch_, buffer = {};
  if (&buffer != &staging_) {
    buffer = {heap.owned(bytes), bytes};
  } else if (void* memory = allocate_mapped(bytes)) {
    buffer = {{static_cast<uint8_t*>(memory), [](uint8_t* done) { (void)free_mapped(done); }}, bytes};
  } else {
    throw std::bad_alloc();
  }
}

// The engine waits for the device between any two launches, so one staging buffer is enough.
Batch Queue::upload(const strata_batch& batch) {
  const std::span<const strata_span> spans(batch.spans, batch.span_count);
  auto page_count = [](const strata_span& span) {
    return divide_up(span.position + span.rows, STRATA_PAGE_TOKENS);
  };
  const size_t rows_at = 16, spans_at = rows_at + batch.rows * sizeof(Row),
               outputs_at = spans_at + spans.size() * sizeof(Span);
  size_t pages_at = outputs_at + round_up(batch.outputs, 2) * sizeof(int), bytes = pages_at;
  for (const strata_span& span : spans) bytes += page_count(span) * sizeof(void*);
  reserve(tables_, bytes), reserve(staging_, bytes);

  uint8_t *host = staging_.memory.get(), *device = tables_.memory.get();
  std::memset(host, 0, rows_at);
  std::copy_n(batch.output_rows, batch.outputs, reinterpret_cast<int*>(host + outputs_at));
  for (int i = 0, chain = 0; i < int(spans.size()); ++i) {
    const strata_span& s = spans[i];
    if (s.tokens != spans[chain].tokens) chain = i;
    reinterpret_cast<Span*>(host + spans_at)[i] = {int(s.row),
                                                   int(s.rows),
                                                   int(s.position),
                                                   int(s.replay),
                                                   int(s.tentative),
                                                   chain,
                                                   static_cast<const uint8_t*>(s.state_in),
                                                   static_cast<uint8_t*>(s.state_out)};
    for (int row = 0, position = s.position; row < int(s.rows); ++row, ++position) {
      reinterpret_cast<Row*>(host + rows_at)[s.row + row] = {s.tokens[position], position, i,
                                                             reinterpret_cast<uint8_t**>(device + pages_at)};
    }
    std::copy_n(s.pages, page_count(s), reinterpret_cast<void**>(host + pages_at));
    pages_at += page_count(s) * sizeof(void*);
  }
  check(GPU(MemcpyAsync)(device, host, bytes, GPU(MemcpyHostToDevice), stream), "starting a step");
  return {reinterpret_cast<Row*>(device + rows_at), reinterpret_cast<Span*>(device + spans_at),
          reinterpret_cast<int*>(device + outputs_at), reinterpret_cast<uint32_t*>(device),
          int(spans.size())};
}

// Returns the scratch that the ops need.
size_t Queue::run_ops(const Run& run, const strata_batch& batch, Step step) {
  size_t most = 0, count = 0;
  for (const Run::Op& op : run.ops) {
    step.rows = op.on_outputs ? batch.outputs : batch.rows;
    step.decode_rows = op.on_outputs ? batch.decode_outputs : batch.decode_rows;
    if (step.rows == 0) break;
    if (step.decode_rows < step.rows && ++count % kOpsBetweenChecks == 0)
      step.launch(watch_abort, 1, 32, 0, batch.abort, step.batch.halted);
    step.scratch_used = 0;
    op.run(step);
    most = std::max(most, step.scratch_used);
  }
  return most;
}

void Queue::launch(Run& run, const strata_batch& batch) {
  uint32_t longest = 0;
  for (const strata_span& span : std::span(batch.spans, batch.span_count))
    longest = std::max(longest, span.position + span.rows);
  const bool decoding = batch.rows == batch.decode_rows;
  if (decoding)
    longest = std::bit_ceil(std::max(longest, 2048u));  // one graph serves until the length doubles
  Step step{card, stream, upload(batch), 0, 0, int(longest), nullptr, true};

  const std::array<int, 4> shape = {int(batch.rows), int(batch.outputs), int(batch.span_count), int(longest)};
  if (!decoding || run.epoch != epoch_ || !run.graphs.contains(shape)) {
    reserve(scratch_, run_ops(run, batch, step));
    step.scratch = scratch_.memory.get(), step.measuring = false;
    if (!decoding) return void(run_ops(run, batch, step));

    if (std::exchange(run.epoch, epoch_) != epoch_ || run.graphs.size() >= kMostGraphs) run.graphs.clear();
    check(GPU(StreamBeginCapture)(stream, GPU(StreamCaptureModeRelaxed)), "capturing a step");
    GPU(Graph_t) graph = nullptr;
    try {
      run_ops(run, batch, step);
    } catch (...) {
      if (GPU(StreamEndCapture)(stream, &graph) == GPU(Success)) (void)GPU(GraphDestroy)(graph);
      throw;
    }
    check(GPU(StreamEndCapture)(stream, &graph), "capturing a step");
    GPU(GraphExec_t) ready = nullptr;
    const auto result = GPU(GraphInstantiateWithFlags)(&ready, graph, 0);
    (void)GPU(GraphDestroy)(graph);
    check(result, "capturing a step");
    run.graphs[shape] = {ready, [](GPU(GraphExec_t) done) { (void)GPU(GraphExecDestroy)(done); }};
  }
  check(GPU(GraphLaunch)(run.graphs[shape].get(), stream), "starting a step");
}

}  // namespace strata::gpu
