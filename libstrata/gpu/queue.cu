#include <cstring>
#include <utility>

#include "gpu/fusion.h"
#include "gpu/pick.h"
#include "gpu/queue.h"
#include "gpu/sketch.h"

namespace strata::gpu {
namespace {

constexpr size_t kMostGraphs = 64;        // of a run; each takes some 20 MiB for a large model
constexpr size_t kOpsBetweenChecks = 48;  // of the abort word: about two layers
constexpr int kPlannedSpans = 8;          // of a step that is measured ahead; each may leave a chunk short

Prepare* preparer(const strata_op& op) {
  switch (op.kind) {
    case STRATA_OP_EMBED:
      return prepare_embed;
    case STRATA_OP_ANGLES:
      return op.weights[1].count ? prepare_angles_on_axes : prepare_angles;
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
    case STRATA_OP_SHORTLIST:
      return prepare_shortlist;
    case STRATA_OP_INPUT:
    case STRATA_OP_REPLACE:
      return prepare_values;
    case STRATA_OP_LAYER_NORM:
      return prepare_layer_norm;
    case STRATA_OP_GELU:
      return prepare_gelu;
    case STRATA_OP_ATTEND_ALL:
      return prepare_attend_all;
    case STRATA_OP_GATHER:
      return op.out.width == op.in[0].width ? prepare_elementwise : prepare_joining_gather;
    case STRATA_OP_ADD:
    case STRATA_OP_SILU:
    case STRATA_OP_MULTIPLY:
    case STRATA_OP_SOFTCAP:
    case STRATA_OP_HYPER_MIX:
    case STRATA_OP_JOIN:
      return prepare_elementwise;
    default:
      return nullptr;  // the n-gram table can be larger than a GPU, so the host looks its rows up
  }
}

std::span<const strata_op> ops_after(std::span<const strata_op> group, std::span<const strata_op> run) {
  return run.subspan(group.data() + group.size() - run.data());
}

Runner runner_for(std::span<const strata_op> group, std::span<const strata_op> run, Loader loader) {
  Prepare* const prepare = group.size() > 1 && group.back().kind == STRATA_OP_HYPER_MIX
                               ? prepare_hyper_connection
                               : preparer(group[0]);
  loader.fused = group.subspan(1);
  loader.following = ops_after(group, run);
  return prepare(group[0], loader);
}

// Reading host memory is slow, so one thread does it now and then for the long kernels to see. Outside a
// graph it comes first, which also holds the others back until their tables are there.
__global__ void watch_abort(Batch batch) {
  await_inputs(true);
  if (threadIdx.x == 0 && *batch.abort) batch.signals->halted = 1;
}

__global__ void copy_words(uint64_t* to, const uint64_t* from, int count) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < count) to[i] = from[i];
}

int page_count(const strata_span& span) {
  return span.pages ? span.window_pages + divide_up(span.position + span.rows, STRATA_PAGE_TOKENS) : 0;
}

size_t place_count(const strata_batch& batch) {
  return batch.places ? batch.rows + size_t(batch.span_count) * STRATA_PAGE_TOKENS : 0;
}

// What a graph depends on.
Run::Shape shape_of(const strata_batch& batch, const Step& step) {
  return {int(batch.rows),        int(batch.outputs), step.batch.span_count,
          step.batch.chunk_count, step.longest,       step.guesses};
}

}  // namespace

Queue::Queue(int index, size_t memory_limit, const char* options)
    : index(index),
      gpu(describe_gpu(index, options)),
      video(gpu),
      heap(video, memory_limit),
      mapped(gpu, video) {}

bool Queue::supports(const strata_op& op) const {
  switch (op.kind) {
    case STRATA_OP_ATTEND:
      if (op.in[2].width) return int(op.in[1].width / op.key_heads) <= kWidestLatentValue;
      return int(op.in[1].width / op.key_heads) <= kWidestLatent &&
             op.out.width <= op.heads * kWidestLatentValue;
    case STRATA_OP_ATTEND_ALL:  // it has no plain kernel to fall back on
      return int(op.out.width / op.heads) <= kWidestEncoderHead && !gpu.choices.plain_attention;
    case STRATA_OP_PROJECT:
      return op.heads <= kMostExperts;
    case STRATA_OP_SELECT:
      return op.in[1].width <= kWidestHead && op.heads <= 32;
    case STRATA_OP_GATED_DELTA:
      return int(op.out.width / op.heads) <= kWidestDeltaHead;
    case STRATA_OP_ROUTE:
      return op.in[0].width <= kMostExperts;
    case STRATA_OP_EXPERTS:
      return op.weights[0].count <= kMostExperts;
    default:
      return preparer(op);
  }
}

const float* Loader::widen(const strata_weight& weight) const {
  if (step.measuring) return nullptr;
  if (!weight.count || weight.format == STRATA_F32) return static_cast<const float*>(weight.data);
  auto fill = [&](uint8_t* floats) { launch_widen(step, weight, reinterpret_cast<float*>(floats)); };
  return reinterpret_cast<float*>(derive(weight, size_t(weight.rows) * weight.columns * sizeof(float), fill));
}

void Queue::measure(std::span<const strata_op> given, uint32_t rows, uint32_t outputs,
                    strata_op_needs* needs) const {
  strata_mailbox mailbox{};
  strata_offload offload{};
  offload.mailbox = &mailbox;
  std::vector<strata_op> ops(given.begin(), given.end());
  for (strata_op& op : ops) {
    if (op.kind == STRATA_OP_EXPERTS && op.in[1].width) op.offload = &offload;
  }
  for (const auto group : fuse(ops, gpu)) {
    Step step{gpu, stream};
    step.batch.span_count = kPlannedSpans;
    step.batch.chunk_count = rows / kChunkRows + kPlannedSpans;
    step.rows = group[0].flags & STRATA_ON_OUTPUTS ? outputs : rows;
    step.longest = rows;
    step.measuring = true;
    runner_for(group, ops, {gpu, step})(step);
    needs[0].lasting_bytes = uint32_t(sketch_bytes(gpu, group[0], ops_after(group, ops)));
    needs[0].scratch_bytes = step.scratch.own_used;
    for (size_t i = 1; i < group.size(); ++i) needs[i].fused = 1;
    needs += group.size();
  }
}

std::unique_ptr<Run> Queue::prepare(std::span<const strata_op> ops) {
  auto run = std::make_unique<Run>();
  if (!ticket_) {
    pick_scratch_ = heap.owned(kPicksAtOnce * sizeof(PickScratch));
    ticket_ = heap.owned(sizeof(uint32_t));
    check(GPU(MemsetAsync)(ticket_.get(), 0, sizeof(uint32_t), stream), "loading");
  }
  auto allocate = [&](size_t bytes) { return heap.owned(bytes); };
  auto derive = [&](const strata_weight& weight, size_t bytes, const Loader::Fill& fill) {
    std::weak_ptr<uint8_t>& known = derived_[{weight.data, weight.format, bytes}];
    Loader::Memory memory = known.lock();
    if (!memory) fill((memory = allocate(bytes)).get());
    known = run->derived.emplace_back(memory);
    return memory.get();
  };
  const Step step{gpu, stream};
  for (const auto group : fuse(ops, gpu)) {
    const strata_op& op = group[0];
    run->ops.push_back({runner_for(group, ops, {gpu, step, allocate, derive}),
                        (op.flags & STRATA_ON_OUTPUTS) != 0,
                        {static_cast<uint8_t*>(op.scratch), op.scratch_bytes}});
  }
  check(GPU(StreamSynchronize)(stream), "loading");
  return run;
}

void Queue::discard(Run* run) {
  delete run;
  prompt_scratch_ = {};
}

void Queue::pick(const strata_pick* picks, int count) {
  launch_picks({gpu, stream}, picks, count, reinterpret_cast<PickScratch*>(pick_scratch_.get()));
}

void Queue::grow(Buffer& buffer, size_t bytes) {
  if (bytes <= buffer.bytes) return;
  epoch_ += &buffer != &prompt_scratch_;
  buffer = {};
  bytes = &buffer == &prompt_scratch_ ? bytes + bytes / 16 : std::max<size_t>(2 * bytes, 1 << 20);
  if (&buffer != &staging_) {
    buffer = {heap.owned(bytes), bytes};
  } else if (void* memory = allocate_mapped(bytes)) {
    buffer = {{static_cast<uint8_t*>(memory), [](uint8_t* done) { (void)free_mapped(done); }}, bytes};
  } else {
    throw std::bad_alloc();
  }
}

// Places the step's tables, with the pages last. The step only measures.
Step Queue::lay_out(const strata_batch& batch) {
  int chunks = 0, pages = 0;
  uint32_t longest = 0;
  for (const strata_span& span : std::span(batch.spans, batch.span_count)) {
    chunks += divide_up(span.rows, kChunkRows);
    pages += page_count(span);
    longest = std::max(longest, span.position + span.rows);
  }
  if (batch.rows == batch.decode_rows)
    longest = std::bit_ceil(std::max(longest, 2048u));  // one graph serves until it doubles
  size_t bytes = sizeof(Signals);
  auto room = [&](size_t size) { return std::exchange(bytes, bytes + (size + 15) / 16 * 16); };
  const size_t rows_at = room(batch.rows * sizeof(Row)), spans_at = room(batch.span_count * sizeof(Span));
  const size_t places_at = room(place_count(batch) * sizeof(strata_place));
  const size_t chunks_at = room((chunks + 1) * sizeof(Chunk)), outputs_at = room(batch.outputs * sizeof(int));
  room(sizeof(int) + pages * sizeof(void*));
  grow(tables_, bytes);
  grow(staging_, bytes);
  uint8_t* at = tables_.memory.get();
  const Batch tables{reinterpret_cast<Row*>(at + rows_at),
                     reinterpret_cast<Span*>(at + spans_at),
                     reinterpret_cast<Chunk*>(at + chunks_at),
                     reinterpret_cast<int*>(at + outputs_at),
                     reinterpret_cast<Signals*>(at),
                     reinterpret_cast<uint32_t*>(ticket_.get()),
                     batch.abort,
                     int(batch.span_count),
                     chunks};
  Step step{gpu, stream, tables, 0, 0, int(longest), true};
  step.row_values = batch.row_values;
  step.guesses = batch.guesses;
  step.places = reinterpret_cast<strata_place*>(at + places_at);
  return step;
}

void Queue::fetch(void* to, const void* from, size_t bytes) {
  if ((reinterpret_cast<uintptr_t>(to) | reinterpret_cast<uintptr_t>(from) | bytes) % 8 || !transfers)
    return check(GPU(MemcpyAsync)(to, from, bytes, GPU(MemcpyDefault), stream), "copying");
  Gpu in_order = gpu;
  in_order.overlaps = false;
  const Step step{in_order, stream};
  step.launch(copy_words, divide_up(bytes / 8, 256), 256, 0, static_cast<uint64_t*>(to),
              static_cast<const uint64_t*>(from), bytes / 8);
}

// The staging buffer is free once the copy before has ended, which is long ago unless launches come in a row.
void Queue::upload(const strata_batch& batch, const Step& step) {
  const Batch& tables = step.batch;
  check(GPU(EventSynchronize)(staged_), "starting a step");
  auto staged = [&]<class T>(const T* on_device) {
    return reinterpret_cast<T*>(staging_.memory.get() +
                                (reinterpret_cast<const uint8_t*>(on_device) - tables_.memory.get()));
  };
  *staged(tables.signals) = {};
  std::copy_n(batch.output_rows, batch.outputs, staged(tables.output_rows));
  std::copy_n(batch.places, place_count(batch), staged(step.places));
  auto* pages = reinterpret_cast<uint8_t* const*>(tables.output_rows + round_up(batch.outputs, 2));
  for (int i = 0, chain = 0, chunk = 0; i < tables.span_count; ++i) {
    const strata_span& s = batch.spans[i];
    if (s.tokens != batch.spans[chain].tokens) chain = i;
    staged(tables.spans)[i] = {int(s.row),
                               int(s.rows),
                               int(s.position),
                               int(s.replay),
                               int(s.tentative),
                               chain,
                               !s.tentative && s.row >= batch.decode_rows && !gpu.choices.plain_delta,
                               chunk,
                               static_cast<const uint8_t*>(s.state_in),
                               static_cast<uint8_t*>(s.state_out)};
    for (int row = 0, position = s.position; row < int(s.rows); ++row, ++position) {
      staged(tables.rows)[s.row + row] = {s.tokens[position], position, i, int(s.window_pages), pages};
      if (row % kChunkRows == 0)
        staged(tables.chunks)[chunk++] = {int(s.row) + row, smaller(kChunkRows, s.rows - row), i, chain};
    }
    std::copy_n(s.pages, page_count(s), reinterpret_cast<void**>(staged(pages)));
    pages += page_count(s);
  }
  staged(tables.chunks)[tables.chunk_count] = {0, 0, -1, -1};
  const size_t bytes = reinterpret_cast<const uint8_t*>(pages) - tables_.memory.get();
  fetch(tables_.memory.get(), staging_.memory.get(), bytes);
  check(GPU(EventRecord)(staged_, stream), "starting a step");
}

// Returns the scratch that the ops need besides what the engine lends.
size_t Queue::run_ops(const Run& run, const strata_batch& batch, Step step) {
  const bool watches = batch.decode_rows < batch.rows || gpu.choices.no_graphs;
  size_t most = 0, count = 0;
  for (const Run::Op& op : run.ops) {
    step.rows = op.on_outputs ? batch.outputs : batch.rows;
    step.decode_rows = op.on_outputs ? batch.decode_outputs : batch.decode_rows;
    if (step.rows == 0) break;
    if (watches && count++ % kOpsBetweenChecks == 0) step.launch(watch_abort, 1, 32, 0, step.batch);
    step.scratch = {op.scratch, step.scratch.own};
    op.run(step);
    most = std::max(most, step.scratch.own_used);
  }
  return most;
}

void Queue::reserve(Run& run, const strata_batch& batch) {
  const Step step = lay_out(batch);
  const bool decoding = batch.rows == batch.decode_rows;
  if (decoding && run.epoch == epoch_ && run.graphs.contains(shape_of(batch, step))) return;
  grow(decoding ? decode_scratch_ : prompt_scratch_, run_ops(run, batch, step));
}

void Queue::build_graph(Run& run, const strata_batch& batch, const Step& step) {
  if (std::exchange(run.epoch, epoch_) != epoch_ || run.graphs.size() >= kMostGraphs) run.graphs.clear();
  GraphBuilder builder;
  Step building = step;
  building.graph = &builder;
  run_ops(run, batch, building);
  run.graphs[shape_of(batch, step)] = builder.finish();
}

// After reserve().
void Queue::launch(Run& run, const strata_batch& batch) {
  Step step = lay_out(batch);
  upload(batch, step);
  const bool decoding = batch.rows == batch.decode_rows;
  step.scratch.own = (decoding ? decode_scratch_ : prompt_scratch_).memory.get();
  step.measuring = false;
  if (!decoding || gpu.choices.no_graphs) {
    run_ops(run, batch, step);
    return;
  }
  if (run.epoch != epoch_ || !run.graphs.contains(shape_of(batch, step))) build_graph(run, batch, step);
  check(GPU(GraphLaunch)(run.graphs[shape_of(batch, step)].get(), stream), "starting a step");
}

}  // namespace strata::gpu
