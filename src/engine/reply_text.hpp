#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace trelliq {

/// Turns tokens' bytes into text that is safe to send: whole characters, and nothing of a stop string.
class ReplyText {
 public:
  explicit ReplyText(std::vector<std::string> stop_strings) : stop_strings_(std::move(stop_strings)) {}

  /// Returns the text that is now certain. Invalid UTF-8 becomes U+FFFD.
  std::string append(std::string_view bytes);
  /// Returns what was held back, once no more is coming.
  std::string flush();
  [[nodiscard]] bool stopped() const { return !stop_.empty(); }
  /// The stop string that it ended at.
  [[nodiscard]] const std::string& stop() const { return stop_; }

 private:
  void decode_whole_characters();

  std::vector<std::string> stop_strings_;
  std::string undecoded_;
  std::string held_;
  std::string stop_;
};

}  // namespace trelliq
