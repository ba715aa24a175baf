#include "engine/sequence.h"

#include <cstring>

#include "base/failure.h"

namespace strata {
namespace {

constexpr size_t kBlocksOfDrafts = 2;  // that a chain of drafts holds besides the sequence's own

// An export is this, the tokens, the pages and the recurrent state; each of those has all sides' parts. With
// a sliding window, the number of its first page comes before the tokens, and its pages after the others.
struct ExportHeader {
  uint32_t magic = 0x51455353 /* "SSEQ" */, version = 1;
  uint64_t layout;
  uint32_t length, replay;
};

// What passes through sliding layers in a step does not count as the sequences' state.
uint64_t budget_for(const Placement& placement, uint64_t limit, uint32_t max_rows) {
  uint64_t passing = 0;
  for (Side side = 0; side < kSides; ++side) passing += placement.passing_bytes(side, max_rows);
  return limit ? std::max(limit, limit + passing) : UINT64_MAX;
}

}  // namespace

uint32_t Sequence::floor() const {
  return recurrent[0] || recurrent[1] || recurrent[2] ? std::max(length() - replay, window_floor)
                                                      : window_floor;
}

void Sequence::slide(uint32_t window) {
  const uint32_t kept = std::min(length(), window + kWindowSlack);
  if (window) drop_window_pages((length() - kept) / STRATA_PAGE_TOKENS, window);
}

void Sequence::drop_window_pages(uint32_t first_kept, uint32_t window) {
  if (first_kept <= first_window_page) return;
  for (std::vector<Memory>& side : window_pages) {
    if (!side.empty()) std::fill(side.begin() + first_window_page, side.begin() + first_kept, nullptr);
  }
  first_window_page = first_kept;
  window_floor = first_kept * STRATA_PAGE_TOKENS + window;
}

void Sequence::append(std::span<const int32_t> ids, int32_t placeholder) {
  const uint32_t start = length();
  tokens.insert(tokens.end(), ids.begin(), ids.end());
  for (uint32_t position = start; position < length(); ++position) {
    if (tokens[position] < 0) embedded.add(position, std::exchange(tokens[position], placeholder));
  }
}

void Sequence::copy_ids(std::span<int32_t> ids) const {
  std::copy_n(tokens.begin(), ids.size(), ids.begin());
  embedded.write_ids(ids);
}

void Sequence::keep(uint32_t kept) {
  require(kept >= floor() && kept <= length(), "this sequence can keep ", floor(), " to ", length(),
          " tokens, not ", kept);
  replay -= std::min(replay, length() - kept);
  truncate(kept);
}

void Sequence::truncate(uint32_t kept) {
  tokens.resize(kept);
  embedded.truncate(kept);
  for (Side side = 0; side < kSides; ++side) {
    for (std::vector<Memory>* list : {&pages[side], &window_pages[side]})
      list->resize(std::min<size_t>(list->size(), pages_for(kept)));
  }
}

StateStore::StateStore(const Placement& placement, std::span<const Accelerator> accelerators, uint64_t limit,
                       uint32_t max_rows)
    : placement_(placement), budget_{budget_for(placement, limit, max_rows)} {
  for (Side side = 0; side < kSides; ++side) {
    const bool has_own = side != kHost && placement.sides[side];
    const Device& device = *placement.sides[has_own ? side : kHost];
    pages_.emplace_back(device, placement.layouts[side].page, budget_,
                        has_own ? accelerators[side - 1].page_limit : 0);
    window_pages_.emplace_back(device, placement.layouts[side].window_page, budget_);
    zeros_[side] =
        device.zeros(recurrent_.emplace_back(device, placement.layouts[side].recurrent, budget_).bytes());
  }
}

Sequence StateStore::empty() const {
  Sequence sequence;
  std::ranges::copy(zeros_, sequence.recurrent);
  return sequence;
}

void StateStore::make_room(Sequence& sequence, uint32_t length) {
  // Only an import is shorter than that.
  const uint32_t window_held = std::max(sequence.length(), sequence.first_window_page * STRATA_PAGE_TOKENS);
  for (Side side = 0; side < kSides; ++side) {
    extend(sequence.pages[side], pages_[side], side, sequence.length(), length);
    extend(sequence.window_pages[side], window_pages_[side], side, window_held, length);
  }
}

void StateStore::extend(std::vector<Memory>& pages, BlockPool& pool, Side side, uint32_t from, uint32_t to) {
  if (!pool.bytes()) return;
  pages.resize(pages_for(from));
  if (from % STRATA_PAGE_TOKENS && pages.back().use_count() > 1) {
    Memory own = pool.take();
    placement_.sides[side]->copy(STRATA_WITHIN_DEVICE, own.get(), pages.back().get(), pool.bytes());
    placement_.sides[side]->finish();  // the other owners may free the original at any time
    pages.back() = std::move(own);
  }
  while (pages.size() < pages_for(to)) pages.push_back(pool.take());
}

void StateStore::expect_spans(size_t count) {
  for (BlockPool& pool : recurrent_) pool.keep_spare(kBlocksOfDrafts * count);
}

std::vector<Memory> StateStore::take_headroom(size_t sequences) {
  std::vector<Memory> blocks;
  try {
    for (size_t i = 0; i < kBlocksOfDrafts * sequences; ++i) {
      for (Side side = 1; side < kSides; ++side) {
        blocks.push_back(recurrent_[side].take());
        blocks.push_back(pages_[side].take());
        blocks.push_back(window_pages_[side].take());
      }
    }
  } catch (const Failure& failure) {
    if (failure.status != STRATA_OUT_OF_MEMORY) throw;
  }
  return blocks;
}

uint64_t StateStore::exported_size(uint32_t length, uint32_t first_window_page) const {
  uint64_t bytes = sizeof(ExportHeader) + (uint64_t(length) + (window() > 0)) * sizeof(int32_t);
  for (Side side = 0; side < kSides; ++side) {
    bytes += pages_for(length) * pages_[side].bytes() + recurrent_[side].bytes();
    bytes += (pages_for(length) - first_window_page) * window_pages_[side].bytes();
  }
  return bytes;
}

void StateStore::for_blocks(const Sequence& sequence, auto visit) const {
  auto visit_pages = [&](const std::vector<Memory>* lists, const std::deque<BlockPool>& pools,
                         uint32_t first) {
    for (uint32_t i = first, end = pages_for(sequence.length()); i < end; ++i) {
      for (Side side = 0; side < kSides; ++side) {
        if (!pools[side].bytes()) continue;
        visit(*placement_.sides[side], lists[side][i], pools[side].bytes());
        if (i + 1 == end || placement_.sides[2]) placement_.sides[side]->finish();
      }
    }
  };
  visit_pages(sequence.pages, pages_, 0);
  visit_pages(sequence.window_pages, window_pages_, sequence.first_window_page);
  for (Side side = 0; side < kSides; ++side) {
    if (!recurrent_[side].bytes()) continue;
    visit(*placement_.sides[side], sequence.recurrent[side], recurrent_[side].bytes());
    placement_.sides[side]->finish();
  }
}

void StateStore::export_to(const Sequence& sequence, uint8_t* bytes) const {
  const ExportHeader header{
      .layout = placement_.layout_hash, .length = sequence.length(), .replay = sequence.replay};
  std::vector<int32_t> ids(sequence.length());
  sequence.copy_ids(ids);
  for (auto part :
       {std::as_bytes(std::span(&header, &header + 1)),
        std::as_bytes(std::span(&sequence.first_window_page, window() > 0)), std::as_bytes(std::span(ids))}) {
    bytes = std::copy_n(reinterpret_cast<const uint8_t*>(part.data()), part.size(), bytes);
  }
  for_blocks(sequence, [&](const Device& device, const Memory& block, uint64_t size) {
    device.copy(STRATA_TO_HOST, bytes, block.get(), size);
    bytes += size;
  });
}

Sequence StateStore::import_from(std::span<const uint8_t> bytes) {
  ExportHeader header{};
  const ExportHeader expected = header;
  require(bytes.size() >= sizeof header, "the exported sequence is truncated");
  std::memcpy(&header, bytes.data(), sizeof header);
  require(header.magic == expected.magic && header.version == expected.version,
          "these bytes are no exported sequence of version 1");
  require(header.layout == placement_.layout_hash, "the exported sequence has another layout of state");
  const uint8_t* next = bytes.data() + sizeof header;
  uint32_t first_page = 0;
  if (window() && bytes.size() >= sizeof header + sizeof first_page) {
    std::memcpy(&first_page, next, sizeof first_page);
    next += sizeof first_page;
  }
  require(header.length <= INT32_MAX &&
              header.replay <= std::min<uint32_t>(header.length, STRATA_WINDOW_ROWS) &&
              (!first_page || uint64_t(first_page) * STRATA_PAGE_TOKENS + window() <= header.length) &&
              bytes.size() == exported_size(header.length, first_page),
          "the exported sequence is damaged");

  Sequence sequence;
  for (Side side = 0; side < kSides; ++side) sequence.recurrent[side] = take_recurrent(side);
  sequence.replay = header.replay;
  sequence.drop_window_pages(first_page, window());
  make_room(sequence, header.length);
  sequence.tokens.resize(header.length);
  std::copy_n(next, header.length * sizeof(int32_t), reinterpret_cast<uint8_t*>(sequence.tokens.data()));
  next += header.length * sizeof(int32_t);
  for_blocks(sequence, [&](const Device& device, const Memory& block, uint64_t size) {
    device.copy(STRATA_TO_DEVICE, block.get(), next, size);
    next += size;
  });
  return sequence;
}

}  // namespace strata
