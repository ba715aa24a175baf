#include "offload/ram_cache.h"

#include <algorithm>
#include <numeric>
#include <ranges>
#include <utility>

#include "base/failure.h"
#include "base/pool.h"

namespace strata {

void RamCache::keep(uint32_t expert) {
  Entry& entry = entries_[expert];
  entry.place = list_of(entry).insert(list_of(entry).end(), expert);
  entry.kept = true;
  entry.checked = false;
  kept_bytes_ += bytes_of(expert);
}

void RamCache::make_room(uint32_t expert, std::list<uint32_t>& victims) {
  while (!fits(expert) && !victims.empty()) {
    const uint32_t victim = victims.front();
    due_.push_back({victim, false});
    victims.pop_front();
    entries_[victim].kept = false;
    kept_bytes_ -= bytes_of(victim);
  }
}

// To the end of its list.
void RamCache::move(uint32_t expert, bool on_device) {
  Entry& entry = entries_[expert];
  std::list<uint32_t>& from = list_of(entry);
  entry.on_device = on_device;
  if (entry.kept) list_of(entry).splice(list_of(entry).end(), from, entry.place);
}

void RamCache::fill(std::span<const float> scores, const strata_host& host) {
  if (store_.is_pinned()) return;
  std::vector<uint32_t> experts(store_.count());
  std::iota(experts.begin(), experts.end(), 0);
  std::ranges::stable_sort(experts, {}, [&](uint32_t expert) {
    const bool on_device = entries_[expert].on_device;
    return std::pair(on_device, on_device ? scores[expert] : -scores[expert]);
  });
  uint64_t bytes = 0;
  std::erase_if(experts, [&](uint32_t expert) { return (bytes += bytes_of(expert)) > store_.ram(); });
  for (uint32_t expert : std::views::reverse(experts)) keep(expert);

  std::ranges::sort(experts);  // the files' order
  std::atomic<bool> readable = true;
  parallel(host, uint32_t(experts.size()), [&](uint32_t i) {
    if (!store_.read(experts[i])) readable = false;
  });
  if (!readable) fail(STRATA_BAD_MODEL, "an expert cannot be read from its file");
}

void RamCache::use(uint32_t expert) {
  if (store_.is_pinned()) return;
  Entry& entry = entries_[expert];
  const bool readable = entry.kept ? entry.checked || store_.map(expert) : store_.read(expert);
  if (!readable) fail(STRATA_BAD_MODEL, "an expert cannot be read from its file");
  if (!entry.kept) {
    make_room(expert, spare_);
    make_room(expert, needed_);
    keep(expert);
  }
  entry.checked = true;
  move(expert, entry.on_device);
}

void RamCache::note_entered(uint32_t expert) { move(expert, true); }

void RamCache::note_evicted(uint32_t expert) {
  move(expert, false);
  if (store_.is_pinned() || entries_[expert].kept) return;
  make_room(expert, spare_);
  if (!fits(expert)) return;
  keep(expert);
  due_.push_back({expert, true});
}

void RamCache::catch_up() {
  if (due_.empty()) return;
  if (working_.valid() && working_.wait_for(std::chrono::seconds(0)) != std::future_status::ready) return;
  // Where the disk has fallen behind, later changes have undone some.
  std::erase_if(due_, [&](const Task& task) { return task.keeps != entries_[task.expert].kept; });
  working_ = std::async(std::launch::async, [this, tasks = std::exchange(due_, {})] {
    os::block_signals();
    for (const auto& [expert, keeps] : tasks) {
      if (closing_) return;
      if (keeps) {
        store_.read(expert);  // a failure is left for the step that needs it to report
      } else {
        store_.drop(expert);
      }
    }
  });
}

}  // namespace strata
