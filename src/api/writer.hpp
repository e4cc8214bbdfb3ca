#pragma once

#include <optional>

#include "trelliq/engine.hpp"
#include "trelliq/token_rows.hpp"

namespace trelliq {

/// write_rows() in two steps, so that a caller learns that the model fits before its own slow work.
class Writer {
 public:
  /// `options` must outlive it.
  Writer(const std::filesystem::path& model, const WritingOptions& options);

  TokenRows write();

 private:
  [[nodiscard]] std::vector<TokenId> opening(int row) const;

  const WritingOptions& options_;
  int rows_at_once_ = 0;
  std::optional<Engine> engine_;
};

}  // namespace trelliq
