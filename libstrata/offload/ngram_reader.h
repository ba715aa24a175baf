// NGRAM_EMBED on a table that stays in its file. Rows are read as they are needed, and a cache keeps recent
// ones.
#pragma once

#include <atomic>
#include <future>
#include <span>

#include "base/device.h"
#include "program/program.h"

namespace strata {

class NgramReader {
 public:
  NgramReader(const Program& program, const strata_host& host) : program_(program), host_(host) {}

  // A backend that takes those ops alone. The reader outlives it.
  strata_backend table();

  // Has the disk fetch the rows of these tokens in the background.
  void expect(std::span<const int32_t> tokens);

  ~NgramReader() { closing_ = true; }

 private:
  struct Table;
  struct Rows {
    const Table* table = nullptr;
    std::vector<uint32_t> entries;
    std::vector<uint8_t> rows;
  };
  static Rows read_ahead(const Table& table, const std::vector<int32_t>& tokens,
                         const std::atomic<bool>& closing);
  void compute(const strata_op& op, const strata_batch& batch);

  const Program& program_;
  const strata_host host_;
  std::vector<std::shared_ptr<Table>> tables_;
  Rows ahead_;
  std::atomic<bool> closing_ = false;
  std::future<Rows> fetching_;
};

}  // namespace strata
