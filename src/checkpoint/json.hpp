#pragma once

#include <filesystem>
#include <nlohmann/json_fwd.hpp>
#include <string>
#include <string_view>

namespace trelliq {

/// Parses a JSON object as Python and editors write them: with a byte order mark, in UTF-16, with NaN or Infinity.
/// `label` says what the text is, in errors.
nlohmann::json parse_json_object(std::string_view text, const std::string& label);

nlohmann::json read_json_object(const std::filesystem::path& path);

}  // namespace trelliq
