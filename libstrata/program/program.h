// A caller's program, checked, with its files mapped and its constants copied.
#pragma once

#include <deque>
#include <span>
#include <vector>

#include "base/os.h"
#include "strata.h"

namespace strata {

// What a program asks of a step's rows.
struct RowRules {
  uint32_t value_width = 0;     // of those that the caller gives
  int64_t placeholder = -1;     // of a REPLACE; without one, every row has values, or none
  uint32_t per_output = 1;      // rows that GATHER joins
  bool in_whole_spans = false;  // a sequence's rows may not be cut
  bool have_places = false;
};

class Program {
 public:
  explicit Program(const strata_config& config);

  const std::vector<strata_op>& ops() const { return ops_; }  // each weight's `data` is a host address
  size_t draft_begin() const { return draft_begin_; }         // the draft head's ops are the last
  bool has_draft_head() const { return draft_begin_ < ops_.size(); }
  const std::vector<uint32_t>& buffer_widths() const { return buffer_widths_; }
  const os::MappedFile& file(uint32_t index) const { return files_[index]; }
  const os::MappedFile* file_of(const strata_weight& weight) const;  // null for a constant
  const RowRules& rows() const { return rows_; }
  uint32_t vocabulary() const { return ops_.back().out.width; }
  uint32_t token_limit() const { return token_limit_; }  // ids below this have an embedding

 private:
  void append(const strata_op* ops, uint32_t count);
  void note_rows(const strata_op& op);
  void check_shared_state() const;
  void mark_fleeting(std::span<strata_op> ops) const;
  void locate(strata_weight& weight);
  void check_views(const strata_op& op, std::vector<int>& written) const;

  std::vector<os::MappedFile> files_;
  std::deque<std::vector<uint8_t>> constants_;
  std::vector<uint32_t> buffer_widths_;
  std::vector<strata_op> ops_;
  RowRules rows_;
  size_t draft_begin_ = 0;
  uint32_t token_limit_ = INT32_MAX;
};

}  // namespace strata
