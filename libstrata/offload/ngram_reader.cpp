#include "offload/ngram_reader.h"

#include <algorithm>
#include <cstring>

#include "base/failure.h"
#include "base/pool.h"
#include "base/stopwatch.h"
#include "program/ngrams.h"
#include "program/ops.h"
#include "quant/decode.h"

namespace strata {
namespace {

constexpr uint64_t kCacheBytes = 96 << 20;
constexpr uint32_t kFewestTaskRows = 16, kMostTaskRows = 256;  // reads that one thread has under way
constexpr double kFromMemory = 20e-6;  // seconds; a read that takes longer went to the disk

}  // namespace

struct NgramReader::Table {
  Table(const strata_op& op, const os::MappedFile& file)
      : op(op),
        file(file),
        row_bytes(quant::geometry(op.weights[0].format).bytes_of(op.weights[0].columns)),
        places(std::clamp<uint64_t>(kCacheBytes / row_bytes, 1, op.weights[0].rows)),
        cached(places),
        rows(new uint8_t[places * row_bytes]) {}

  uint64_t offset(uint32_t entry) const { return op.weights[0].offset + entry * row_bytes; }

  const strata_op op;
  const os::MappedFile& file;
  const uint64_t row_bytes, places;
  std::vector<uint32_t> cached;  // each place's entry + 1
  std::unique_ptr<uint8_t[]> rows;
  std::atomic<bool> on_disk = true;  // whether recent reads were slow, so that announcing them pays
};

strata_backend NgramReader::table() {
  strata_backend table{};
  table.size = sizeof table;
  table.abi_version = STRATA_ABI_VERSION;
  table.self = this;
  table.close = [](void*) {};
  table.supports = [](void*, const strata_op* op) {
    return int32_t(op->kind == STRATA_OP_NGRAM_EMBED && op->weights[0].file != kNoFile);
  };
  using Run = std::span<const strata_op>;
  table.prepare = [](void*, const strata_op* ops, uint32_t count, void** run,
                     strata_error*) -> strata_status {
    *run = new Run(ops, count);
    return STRATA_OK;
  };
  table.discard = [](void*, void* run) { delete static_cast<Run*>(run); };
  table.launch = [](void* self, void* run, const strata_batch* batch, strata_error*) -> strata_status {
    for (const strata_op& op : *static_cast<Run*>(run)) static_cast<NgramReader*>(self)->compute(op, *batch);
    return STRATA_OK;
  };
  return table;
}

void NgramReader::compute(const strata_op& op, const strata_batch& batch) {
  auto found = std::ranges::find(tables_, op.index, [](const auto& table) { return table->op.index; });
  Table& table = found != tables_.end()
                     ? **found
                     : *tables_.emplace_back(std::make_shared<Table>(op, program_.file(op.weights[0].file)));
  const uint32_t heads = op.weights[2].columns, columns = op.weights[0].columns, count = batch.rows * heads;
  std::vector<uint32_t> entries;
  for (uint32_t row = 0; row < batch.rows; ++row) {
    const strata_span& span = batch.spans[batch.row_spans[row]];
    each_ngram_entry(op, span.tokens, span.position + row - span.row,
                     [&](uint32_t entry) { entries.push_back(entry); });
  }
  auto place = [&](uint32_t n) { return &table.rows[entries[n] % table.places * table.row_bytes]; };
  auto known = [&](uint32_t n) -> const uint8_t* {
    const size_t i = n - batch.decode_rows * heads;
    if (ahead_.table == &table && i < ahead_.entries.size() && ahead_.entries[i] == entries[n])
      return &ahead_.rows[i * table.row_bytes];
    return table.cached[entries[n] % table.places] == entries[n] + 1 ? place(n) : nullptr;
  };

  std::vector<uint8_t> fresh(count * table.row_bytes);
  std::atomic<int> error = 0;
  const uint32_t each = std::clamp(count / host_.threads, kFewestTaskRows, kMostTaskRows);
  parallel(host_, (count + each - 1) / each, [&](uint32_t task) {
    const uint32_t begin = task * each, end = std::min(count, begin + each);
    const Stopwatch stopwatch;
    for (uint32_t n = begin; table.on_disk && n < end; ++n) {
      if (!known(n)) table.file.expect(table.offset(entries[n]), table.row_bytes);
    }
    uint32_t reads = 0;
    for (uint32_t n = begin; n < end && !error; ++n) {
      const uint8_t* row = known(n);
      if (!row) {
        row = &fresh[n * table.row_bytes];
        ++reads;
        if (const int cause =
                table.file.read(table.offset(entries[n]), table.row_bytes, &fresh[n * table.row_bytes]))
          error = cause;
      }
      quant::decode(op.weights[0].format, row, columns,
                    op.out.data + size_t(n / heads) * op.out.stride + n % heads * columns);
    }
    if (reads) table.on_disk = stopwatch.seconds() > reads * kFromMemory / (table.on_disk ? 4 : 1);
  });
  if (error)
    fail(STRATA_BAD_MODEL, "the n-gram table cannot be read from ", table.file.path, ": ",
         std::generic_category().message(error));
  if (!table.on_disk) return;  // the system's cache is quicker to read again than ours is to fill
  for (uint32_t n = 0; n < count; ++n) entries[n] = known(n) ? UINT32_MAX : entries[n];
  for (uint32_t n = 0; n < count; ++n) {
    if (entries[n] == UINT32_MAX) continue;
    std::memcpy(place(n), &fresh[n * table.row_bytes], table.row_bytes);
    table.cached[entries[n] % table.places] = entries[n] + 1;
  }
}

// A row that cannot be read is left for the step that needs it to report.
NgramReader::Rows NgramReader::read_ahead(const Table& table, const std::vector<int32_t>& tokens,
                                          const std::atomic<bool>& closing) {
  os::block_signals();
  Rows read{&table, {}, {}};
  for (uint32_t position = 0; position < tokens.size(); ++position)
    each_ngram_entry(table.op, tokens.data(), position,
                     [&](uint32_t entry) { read.entries.push_back(entry); });
  read.rows.resize(read.entries.size() * table.row_bytes);
  for (size_t i = 0, announced = 0; i < read.entries.size() && !closing; ++i) {
    for (; table.on_disk && announced < std::min(read.entries.size(), i + kMostTaskRows); ++announced)
      table.file.expect(table.offset(read.entries[announced]), table.row_bytes);
    if (table.file.read(table.offset(read.entries[i]), table.row_bytes, &read.rows[i * table.row_bytes]))
      read.entries[i] = UINT32_MAX;
  }
  return read;
}

void NgramReader::expect(std::span<const int32_t> upcoming) {
  if (fetching_.valid() && fetching_.wait_for(std::chrono::seconds(0)) == std::future_status::ready)
    ahead_ = fetching_.get();
  if (fetching_.valid() || upcoming.empty() || tables_.empty()) return;
  fetching_ = std::async(std::launch::async, read_ahead, std::cref(*tables_[0]),
                         std::vector(upcoming.begin(), upcoming.end()), std::cref(closing_));
}

}  // namespace strata
