#include "backends/cache_format.hpp"

#include "core/text.hpp"
#include "trelliq/error.hpp"

namespace trelliq {

CacheFormat CacheFormat::parse(std::string_view name) {
  const auto bits_at = [&](std::size_t at, char letter) {
    return name[at] == letter && name[at + 1] >= '2' && name[at + 1] <= '8';
  };
  if (name == "f16") return {};
  if (name == "fp8") return {CacheKind::kFp8, 8, 8};
  if ((name.size() == 2 && bits_at(0, 'q')) || (name.size() == 4 && bits_at(0, 'k') && bits_at(2, 'v'))) {
    return {CacheKind::kIntegers, name[1] - '0', name.back() - '0'};
  }
  throw ArgumentError(concat("There is no cache type ", quote(name),
                             ". Use f16, fp8, q2 to q8, or 2 to 8 bits for keys and values apart, as in k8v5."));
}

}  // namespace trelliq
