#pragma once

#include <filesystem>
#include <memory>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace trelliq {

/// Typed reads from a JSON object of settings. A null counts as absent, and errors name the file and the key.
/// Values may be bool, int, double, std::string, or a vector of the last three, which also accepts a lone value.
/// So may a vector of vectors of int.
class Config {
 public:
  /// No settings at all.
  Config();
  static Config read(const std::filesystem::path& path);
  static Config read_if_present(const std::filesystem::path& path);
  static Config parse(std::string_view text, const std::string& label);

  template <class T>
  [[nodiscard]] std::optional<T> find(std::string_view key) const;

  template <class T>
  [[nodiscard]] T get(std::string_view key, T fallback) const {
    return find<T>(key).value_or(std::move(fallback));
  }

  template <class T>
  [[nodiscard]] T require(std::string_view key) const {
    std::optional<T> value = find<T>(key);
    if (!value) fail(key, "is missing");
    return *std::move(value);
  }

  /// A whole number from 1 to `most`. Without a fallback it is required.
  [[nodiscard]] int count(std::string_view key, int most, std::optional<int> fallback = {}) const;
  /// A number above zero that a float holds. Without a fallback it is required.
  [[nodiscard]] double positive(std::string_view key, std::optional<double> fallback = {}) const;

  /// The object under `key`; it is empty if there is none.
  [[nodiscard]] Config section(std::string_view key) const;
  /// The objects of the list under `key`; none if it is absent.
  [[nodiscard]] std::vector<Config> sections(std::string_view key) const;
  [[nodiscard]] std::vector<std::string> keys() const;
  [[nodiscard]] bool has(std::string_view key) const;
  [[nodiscard]] bool has_section(std::string_view key) const;
  [[nodiscard]] bool has_text(std::string_view key) const;
  /// Whether the key is present with null, which for some keys means "off" where absence means a default.
  [[nodiscard]] bool is_null(std::string_view key) const;
  [[nodiscard]] bool empty() const;
  [[nodiscard]] const std::string& label() const { return label_; }
  /// With the sections that it is in.
  [[nodiscard]] std::string path_of(std::string_view key) const { return prefix_ + std::string(key); }

  [[noreturn]] void fail(std::string_view key, std::string_view problem,
                         std::string_view advice = "Correct it, or download the file again") const;

 private:
  Config(std::shared_ptr<const nlohmann::json> object, std::string label, std::string prefix);
  [[nodiscard]] const nlohmann::json* value(std::string_view key) const;

  std::shared_ptr<const nlohmann::json> object_;
  std::string label_;
  std::string prefix_;
};

}  // namespace trelliq
