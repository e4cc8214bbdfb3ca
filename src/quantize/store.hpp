#pragma once

#include <chrono>
#include <mutex>
#include <set>
#include <string>

#include "checkpoint/tensor_writer.hpp"
#include "quantize/matrix_quantizer.hpp"
#include "quantize/work_folder.hpp"

namespace trelliq::quantize {

/// The result's tensors as they are made, and a journal of those that are safely on the disk. Safe from any thread.
class Store {
 public:
  /// Makes the files and copies the plain tensors, unless that was done before.
  Store(const Workshop& shop, const WorkFolder& folder, const Source& source, const Rates& rates,
        std::int64_t shard_bytes);

  [[nodiscard]] bool has(const std::string& name) const;
  /// Quantizes a matrix at its rate, with the survey's costs of its outputs, unless it is there already.
  void quantize(const Workshop& shop, const Matrix& matrix, const Moments* inputs);
  void quantize_embedding(const Workshop& shop, const Matrix& table);
  /// Makes all that is finished survive a crash. That also happens every few seconds.
  void commit();

  /// What the result has in a matrix's place. It can be read once has() it.
  [[nodiscard]] Matrix replacement(const Matrix& matrix) const;
  [[nodiscard]] Matrix replacement_embedding(const Matrix& table) const;
  [[nodiscard]] const Rates& rates() const { return rates_; }

 private:
  void read_journal();
  void finish(const std::string& name);
  void write_journal();

  const Rates& rates_;
  TensorMap survey_;
  TensorWriter writer_;
  Checkpoint result_;
  OutputFile journal_;

  mutable std::mutex mutex_;
  std::set<std::string> finished_;
  std::string uncommitted_;
  std::int64_t journal_bytes_ = 0;
  std::chrono::steady_clock::time_point committed_ = std::chrono::steady_clock::now();
};

}  // namespace trelliq::quantize
