#include "checkpoint/config.hpp"

#include <cmath>
#include <limits>
#include <nlohmann/json.hpp>
#include <type_traits>
#include <utility>

#include "checkpoint/json.hpp"
#include "core/text.hpp"
#include "trelliq/error.hpp"

namespace trelliq {
namespace {

using nlohmann::json;

bool convert(const json& from, bool& to) { return from.is_boolean() && (from.get_to(to), true); }
bool convert(const json& from, double& to) { return from.is_number() && (from.get_to(to), true); }
bool convert(const json& from, std::string& to) { return from.is_string() && (from.get_to(to), true); }

// Tools that pass a config through floats write 4096.0.
bool convert(const json& from, int& to) {
  double number = 0;
  if (!convert(from, number) || number != std::floor(number)) return false;
  if (std::abs(number) > std::numeric_limits<int>::max()) return false;
  to = static_cast<int>(number);
  return true;
}

template <class T>
bool convert(const json& from, std::vector<T>& to) {
  if (!from.is_array()) return convert(from, to.emplace_back());
  for (const json& item : from) {
    if (!convert(item, to.emplace_back())) return false;
  }
  return true;
}

template <class T>
std::string expected() {
  if constexpr (std::is_same_v<T, bool>) {
    return "true or false";
  } else if constexpr (std::is_same_v<T, int>) {
    return "a whole number below 2^31";
  } else if constexpr (std::is_same_v<T, double>) {
    return "a number";
  } else if constexpr (std::is_same_v<T, std::string>) {
    return "a string";
  } else {
    return "a list, each item " + expected<typename T::value_type>();
  }
}

}  // namespace

Config::Config() : object_(std::make_shared<json>(json::object())) {}

Config::Config(std::shared_ptr<const json> object, std::string label, std::string prefix)
    : object_(std::move(object)), label_(std::move(label)), prefix_(std::move(prefix)) {}

Config Config::read(const std::filesystem::path& path) {
  return {std::make_shared<json>(read_json_object(path)), quote(path.string()), ""};
}

Config Config::read_if_present(const std::filesystem::path& path) {
  std::error_code ignored;
  return exists(symlink_status(path, ignored)) ? read(path) : Config();
}

Config Config::parse(std::string_view text, const std::string& label) {
  return {std::make_shared<json>(parse_json_object(text, label)), label, ""};
}

const json* Config::value(std::string_view key) const {
  const auto found = object_->find(key);
  return found == object_->end() || found->is_null() ? nullptr : &*found;
}

template <class T>
std::optional<T> Config::find(std::string_view key) const {
  const json* found = value(key);
  if (found == nullptr) return std::nullopt;
  T result{};
  if (!convert(*found, result)) fail(key, concat("must be ", expected<T>(), ", not ", quote(found->dump())));
  return result;
}

template std::optional<bool> Config::find(std::string_view) const;
template std::optional<int> Config::find(std::string_view) const;
template std::optional<double> Config::find(std::string_view) const;
template std::optional<std::string> Config::find(std::string_view) const;
template std::optional<std::vector<int>> Config::find(std::string_view) const;
template std::optional<std::vector<std::vector<int>>> Config::find(std::string_view) const;
template std::optional<std::vector<double>> Config::find(std::string_view) const;
template std::optional<std::vector<std::string>> Config::find(std::string_view) const;

int Config::count(std::string_view key, int most, std::optional<int> fallback) const {
  const int number = fallback ? get(key, *fallback) : require<int>(key);
  if (number < 1 || number > most) fail(key, concat("must be from 1 to ", most, ", not ", number));
  return number;
}

double Config::positive(std::string_view key, std::optional<double> fallback) const {
  const double number = fallback ? get(key, *fallback) : require<double>(key);
  if (number < std::numeric_limits<float>::min() || number > std::numeric_limits<float>::max()) {
    fail(key, concat("must be a finite number above 0, not ", number));
  }
  return number;
}

Config Config::section(std::string_view key) const {
  const json* found = value(key);
  if (found != nullptr && !found->is_object()) fail(key, "must be an object, not " + quote(found->dump()));
  auto object = found != nullptr ? std::shared_ptr<const json>(object_, found) : Config().object_;
  return {std::move(object), label_, concat(prefix_, key, ".")};
}

std::vector<Config> Config::sections(std::string_view key) const {
  std::vector<Config> all;
  const json* found = value(key);
  if (found == nullptr) return all;
  for (const json& item : *found) {
    if (!found->is_array() || !item.is_object()) fail(key, "must be a list of objects");
    all.push_back({std::shared_ptr<const json>(object_, &item), label_, concat(prefix_, key, ".", all.size(), ".")});
  }
  return all;
}

std::vector<std::string> Config::keys() const {
  std::vector<std::string> all;
  for (const auto& item : object_->items()) all.push_back(item.key());
  return all;
}

bool Config::has(std::string_view key) const { return value(key) != nullptr; }

bool Config::has_section(std::string_view key) const { return has(key) && value(key)->is_object(); }

bool Config::has_text(std::string_view key) const { return has(key) && value(key)->is_string(); }

bool Config::is_null(std::string_view key) const { return object_->contains(key) && !has(key); }

bool Config::empty() const { return object_->empty(); }

void Config::fail(std::string_view key, std::string_view problem, std::string_view advice) const {
  throw CheckpointError(concat("In ", label_, ", ", quote(path_of(key)), " ", problem, ". ", advice, "."));
}

}  // namespace trelliq
