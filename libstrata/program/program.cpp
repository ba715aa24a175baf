#include "program/program.h"

#include <algorithm>
#include <map>

#include "base/failure.h"
#include "program/ops.h"

namespace strata {
namespace {

// These keep every size that the engine and the kernels derive well inside its integer type.
constexpr uint32_t kMostOps = 1 << 16, kMostWidth = 1 << 22, kMostExperts = 1 << 14;

// What a buffer holds at a point of the program.
enum Contents { kNothing, kStepRows, kOutputRows };

void expect(bool holds, const char* message) {
  if (!holds) fail(STRATA_BAD_MODEL, message);
}

}  // namespace

Program::Program(const strata_config& config) {
  require(config.ops && config.buffer_widths && (config.files || !config.file_count), "an array is NULL");
  expect(config.op_count > 0 && uint64_t(config.op_count) + config.draft_op_count <= kMostOps &&
             config.buffer_count <= kMostOps,
         "a program has 1 to 65,536 ops, and at most as many buffers");
  for (uint32_t i = 0; i < config.file_count; ++i) {
    require(config.files[i], "a file's path is NULL");
    files_.push_back(os::map_file(config.files[i]));
  }
  buffer_widths_.assign(config.buffer_widths, config.buffer_widths + config.buffer_count);
  for (uint32_t width : buffer_widths_)
    expect(width <= kMostWidth, "a buffer is wider than 4,194,304 floats");

  append(config.ops, config.op_count);
  draft_begin_ = ops_.size();
  if (config.draft_op_count) append(config.ops + config.op_count, config.draft_op_count);
  expect(vocabulary() == ops_[draft_begin_ - 1].out.width, "the draft head has another vocabulary");
  expect(vocabulary() <= token_limit_ || !has_draft_head(),
         "the draft head gives tokens that have no embedding");
  expect(rows_.placeholder < int64_t(token_limit_), "the placeholder is outside the vocabulary");
  check_shared_state();
}

void Program::note_rows(const strata_op& op) {
  rows_.have_places |= has_axes(op);
  const uint32_t joined = op.kind == STRATA_OP_GATHER ? op.out.width / op.in[0].width : 1;
  const bool needs_whole_spans = joined > 1 || op.kind == STRATA_OP_ATTEND_ALL;
  expect(!draft_begin_ || !(needs_whole_spans || value_width(op)), "it cannot be part of a draft head");
  rows_.in_whole_spans |= needs_whole_spans;
  rows_.per_output = std::max(rows_.per_output, joined);
  if (!value_width(op)) return;
  const int64_t placeholder = op.kind == STRATA_OP_REPLACE ? int64_t(op.boundary) : -1;
  expect(!rows_.value_width || (rows_.value_width == value_width(op) && rows_.placeholder == placeholder),
         "it takes other values than an earlier op");
  rows_.value_width = value_width(op);
  rows_.placeholder = placeholder;
}

const os::MappedFile* Program::file_of(const strata_weight& weight) const {
  return weight.file == kNoFile ? nullptr : &files_[weight.file];
}

void Program::check_shared_state() const {
  std::map<uint32_t, const strata_op*> first;
  for (size_t i = 0; i < ops_.size(); ++i) {
    const strata_op& op = ops_[i];
    const uint64_t bytes = state_need(op).bytes;
    const bool known = first.contains(op.state);
    expect(i < draft_begin_ || !bytes || known,
           "the draft head has state that the first program does not keep");
    if (!op.state) continue;
    const strata_op& other = *first.try_emplace(op.state, &op).first->second;
    expect(other.kind == op.kind && state_need(other).bytes == bytes && other.window == op.window,
           "ops share state of different shapes");
  }
}

void Program::append(const strata_op* ops, uint32_t count) {
  std::vector<int> written(buffer_widths_.size(), kNothing);
  bool gathered = false;
  for (uint32_t i = 0; i < count; ++i) {
    strata_op& op = ops_.emplace_back(ops[i]);
    require(op.size == sizeof op, "an op has size ", op.size, ", not ", sizeof op);
    try {
      expect(!op.reserved && !op.scratch && !op.scratch_bytes, "it sets a reserved field");
      for (strata_weight& weight : op.weights) locate(weight);
      expect(op.flags < 2 * STRATA_TANH, "it has an unknown flag");
      check_op(op);
      expect(!gathered || !needs_sequence(op), "it cannot come after GATHER");
      gathered = gathered || op.kind == STRATA_OP_GATHER;
      if (gathered) op.flags |= STRATA_ON_OUTPUTS;
      check_views(op, written);
      note_rows(op);
    } catch (const Failure& failure) {
      fail(failure.status, "op ", ops_.size() - 1, " (kind ", op.kind, ") is invalid: ", failure.what());
    }
    op.offload = nullptr;
    op.index = uint32_t(ops_.size() - 1);
    if (draft_begin_) op.flags |= STRATA_IN_DRAFT_HEAD;
    if (op.kind == STRATA_OP_EMBED) token_limit_ = std::min(token_limit_, op.weights[0].rows);
  }
  expect(gathered, "the program has no GATHER");
  mark_fleeting(std::span(ops_).last(count));
}

// A backend cannot tell by itself, since it may be given a few ops at a time.
void Program::mark_fleeting(std::span<strata_op> ops) const {
  std::vector<bool> read_later(buffer_widths_.size());
  if (ops.back().out.width) read_later[ops.back().out.buffer] = true;
  for (size_t i = ops.size() - 1; i > 0; --i) {
    strata_op& op = ops[i];
    if (op.kind == STRATA_OP_HYPER_MIX && !read_later[op.in[0].buffer]) op.flags |= STRATA_LAST_READ;
    if (strata_op& before = ops[i - 1]; before.out.width && !read_later[before.out.buffer])
      before.flags |= STRATA_FLEETING;
    if (op.out.width)
      read_later[op.out.buffer] = keeps_out(op) || op.out.width < buffer_widths_[op.out.buffer];
    for (const strata_view& in : op.in) {
      if (in.width) read_later[in.buffer] = true;
    }
  }
}

void Program::locate(strata_weight& weight) {
  if (weight.count == 0) return void(weight = {});
  expect(weight.count <= kMostExperts && weight.columns <= kMostWidth && weight.stride < 1ull << 48,
         "a weight is too large");
  const uint64_t each = matrix_bytes(weight);
  expect(each > 0, "a weight is empty, has an unknown format, or has rows that hold no whole blocks");
  weight.row_bytes = uint32_t(each / weight.rows);
  const uint64_t bytes = (weight.count - 1) * weight.stride + each;
  if (weight.data) {
    const auto* given = static_cast<const uint8_t*>(weight.data);
    weight.data = constants_.emplace_back(given, given + bytes).data();
    weight.file = kNoFile;
    return;
  }
  expect(weight.file < files_.size(), "a weight names no file");
  const os::MappedFile& file = files_[weight.file];
  expect(bytes <= file.size && weight.offset <= file.size - bytes, "a weight lies past the end of its file");
  weight.data = file.data.get() + weight.offset;
}

void Program::check_views(const strata_op& op, std::vector<int>& written) const {
  auto check_bounds = [&](const strata_view& view) {
    expect(view.buffer < buffer_widths_.size() &&
               uint64_t(view.offset) + view.width <= buffer_widths_[view.buffer],
           "a view lies outside its buffer");
  };
  const strata_view& out = op.out;
  const Contents rows = op.flags & STRATA_ON_OUTPUTS ? kOutputRows : kStepRows;
  if (out.width) check_bounds(out);
  for (const strata_view& in : op.in) {
    if (!in.width) continue;
    check_bounds(in);
    expect(written[in.buffer] == (op.kind == STRATA_OP_GATHER ? kStepRows : rows),
           "an input holds nothing yet");
    const bool apart = in.offset >= out.offset + out.width || out.offset >= in.offset + in.width;
    expect(!out.width || in.buffer != out.buffer || (apart && op.kind != STRATA_OP_GATHER),
           "an input overlaps the output");
  }
  expect(!keeps_out(op) || written[out.buffer] == rows, "the output that it adds to holds nothing yet");
  if (out.width) written[out.buffer] = rows;
}

}  // namespace strata
