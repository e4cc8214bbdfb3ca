#include "checkpoint/json.hpp"

#include <nlohmann/json.hpp>

#include "checkpoint/file.hpp"
#include "core/math.hpp"
#include "core/text.hpp"
#include "trelliq/error.hpp"

namespace trelliq {
namespace {

constexpr int kMaxDepth = 64;
constexpr std::int64_t kMaxFileBytes = 256 * kMiB;

[[noreturn]] void fail(const std::string& label, const std::string& problem) {
  throw CheckpointError(concat(label, " ", problem, ". Correct it, or download the file again."));
}

std::string utf16_to_utf8(std::string_view bytes) {
  const bool big_endian = bytes.front() == '\xFE';
  const auto unit = [&](std::size_t at) -> char32_t {
    return static_cast<unsigned char>(bytes[at + (big_endian ? 0 : 1)]) << 8 |
           static_cast<unsigned char>(bytes[at + (big_endian ? 1 : 0)]);
  };
  std::string text;
  for (std::size_t at = 2; at + 1 < bytes.size(); at += 2) {
    char32_t code_point = unit(at);
    if ((code_point & 0xFC00) == 0xD800 && at + 3 < bytes.size()) {
      at += 2;
      code_point = 0x10000 + ((code_point & 0x3FF) << 10 | (unit(at) & 0x3FF));
    }
    append_utf8(text, code_point);
  }
  return text;
}

/// Replaces Python's non-finite numbers, and bounds the nesting, on which printing and copying a value recurse.
std::string to_strict_json(std::string_view text, const std::string& label) {
  std::string strict;
  std::size_t copied = 0;
  const auto replace = [&](std::size_t at, std::string_view word, std::string_view with) {
    if (!text.substr(at).starts_with(word)) return;
    strict.append(text.substr(copied, at - copied)).append(with);
    copied = at + word.size();
  };
  int depth = 0;
  bool in_string = false;
  for (std::size_t at = 0; at < text.size(); ++at) {
    const char c = text[at];
    if (c == '"') {
      in_string = !in_string;
    } else if (in_string) {
      if (c == '\\') ++at;
    } else if (c == '[' || c == '{') {
      if (++depth > kMaxDepth) fail(label, concat("is nested more than ", kMaxDepth, " levels deep"));
    } else if (c == ']' || c == '}') {
      --depth;
    } else if (at >= copied && (c == 'I' || c == 'N')) {
      replace(at, "Infinity", "1e308");
      replace(at, "NaN", "null");
    }
  }
  return strict.append(text.substr(copied));
}

}  // namespace

nlohmann::json parse_json_object(std::string_view text, const std::string& label) {
  if (text.empty()) fail(label, "is empty");
  const bool utf16 = text.starts_with("\xFF\xFE") || text.starts_with("\xFE\xFF");
  const std::string strict = utf16 ? to_strict_json(utf16_to_utf8(text), label) : to_strict_json(text, label);
  nlohmann::json value;
  try {
    value = nlohmann::json::parse(strict);
  } catch (const nlohmann::json::exception& error) {
    // Drop the library's "[json.exception...]" tag and its echo of the input.
    std::string_view reason = error.what();
    reason = reason.substr(reason.find(' ') + 1);
    fail(label, "is not valid JSON: " + quote(reason.substr(0, reason.find("; last read"))));
  }
  if (!value.is_object()) fail(label, "is not a JSON object");
  return value;
}

nlohmann::json read_json_object(const std::filesystem::path& path) {
  const File file(path);
  if (file.size() > kMaxFileBytes) {
    fail(file.label(), concat("has ", format_bytes(file.size()), ", over the limit of ", format_bytes(kMaxFileBytes)));
  }
  return parse_json_object(file.text(0, file.size()), file.label());
}

}  // namespace trelliq
