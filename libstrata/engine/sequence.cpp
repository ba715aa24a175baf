#include "engine/sequence.h"

#include <cstring>

#include "base/failure.h"

namespace strata {
namespace {

constexpr size_t kBlocksOfDrafts = 2;  // that a chain of drafts holds besides the sequence's own

// An export is this, the tokens, the pages and the recurrent state; each of those has all sides' parts.
struct ExportHeader {
  uint32_t magic = 0x51455353 /* "SSEQ" */, version = 1;
  uint64_t layout;
  uint32_t length, replay;
};

}  // namespace

void Sequence::keep(uint32_t kept) {
  require(kept >= floor() && kept <= length(), "this sequence can keep ", floor(), " to ", length(),
          " tokens, not ", kept);
  replay -= std::min(replay, length() - kept);
  truncate(kept);
}

void Sequence::truncate(uint32_t kept) {
  tokens.resize(kept);
  for (auto& side : pages) side.resize(std::min<size_t>(side.size(), pages_for(kept)));
}

StateStore::StateStore(const Placement& placement, std::span<const Accelerator> accelerators, uint64_t limit)
    : placement_(placement), budget_{limit ? limit : UINT64_MAX} {
  for (Side side = 0; side < kSides; ++side) {
    const bool has_own = side != kHost && placement.sides[side];
    const Device& device = *placement.sides[has_own ? side : kHost];
    pages_.emplace_back(device, placement.layouts[side].page, budget_,
                        has_own ? accelerators[side - 1].page_limit : 0);
    zeros_[side] =
        device.zeros(recurrent_.emplace_back(device, placement.layouts[side].recurrent, budget_).bytes());
  }
}

Sequence StateStore::empty() const { return {{}, {}, {zeros_[0], zeros_[1], zeros_[2]}}; }

void StateStore::make_room(Sequence& sequence, uint32_t length) {
  for (Side side = 0; side < kSides; ++side) {
    if (!pages_[side].bytes()) continue;
    std::vector<Memory>& pages = sequence.pages[side];
    pages.resize(pages_for(sequence.length()));
    if (sequence.length() % STRATA_PAGE_TOKENS && pages.back().use_count() > 1) {
      Memory own = pages_[side].take();
      placement_.sides[side]->copy(STRATA_WITHIN_DEVICE, own.get(), pages.back().get(), pages_[side].bytes());
      placement_.sides[side]->finish();  // the other owners may free the original at any time
      pages.back() = std::move(own);
    }
    while (pages.size() < pages_for(length)) pages.push_back(pages_[side].take());
  }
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
      }
    }
  } catch (const Failure& failure) {
    if (failure.status != STRATA_OUT_OF_MEMORY) throw;
  }
  return blocks;
}

uint64_t StateStore::exported_size(uint32_t length) const {
  uint64_t bytes = sizeof(ExportHeader) + uint64_t(length) * sizeof(int32_t);
  for (Side side = 0; side < kSides; ++side)
    bytes += pages_for(length) * pages_[side].bytes() + recurrent_[side].bytes();
  return bytes;
}

void StateStore::for_blocks(const Sequence& sequence, auto visit) const {
  for (uint32_t i = 0, pages = pages_for(sequence.length()); i <= pages; ++i) {
    for (Side side = 0; side < kSides; ++side) {
      const uint64_t bytes = (i < pages ? pages_ : recurrent_)[side].bytes();
      if (!bytes) continue;
      visit(*placement_.sides[side], i < pages ? sequence.pages[side][i] : sequence.recurrent[side], bytes);
      if (i + 1 >= pages || placement_.sides[2]) placement_.sides[side]->finish();
    }
  }
}

void StateStore::export_to(const Sequence& sequence, uint8_t* bytes) const {
  const ExportHeader header{
      .layout = placement_.layout_hash, .length = sequence.length(), .replay = sequence.replay};
  for (auto part :
       {std::as_bytes(std::span(&header, &header + 1)), std::as_bytes(std::span(sequence.tokens))}) {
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
  require(header.length <= INT32_MAX && bytes.size() == exported_size(header.length) &&
              header.replay <= std::min<uint32_t>(header.length, STRATA_WINDOW_ROWS),
          "the exported sequence is damaged");

  Sequence sequence{{}, {}, {take_recurrent(0), take_recurrent(1), take_recurrent(2)}, header.replay};
  make_room(sequence, header.length);
  sequence.tokens.resize(header.length);
  const uint8_t* next = bytes.data() + sizeof header;
  std::copy_n(next, header.length * sizeof(int32_t), reinterpret_cast<uint8_t*>(sequence.tokens.data()));
  next += header.length * sizeof(int32_t);
  for_blocks(sequence, [&](const Device& device, const Memory& block, uint64_t size) {
    device.copy(STRATA_TO_DEVICE, block.get(), next, size);
    next += size;
  });
  return sequence;
}

}  // namespace strata
