#include "checkpoint/vocabulary.hpp"

#include <array>
#include <charconv>
#include <nlohmann/json.hpp>
#include <utility>

#include "checkpoint/json.hpp"
#include "core/text.hpp"
#include "trelliq/error.hpp"

namespace trelliq {
namespace {

using nlohmann::json;

/// Undoes byte-level BPE's spelling, in which printable Latin-1 bytes stand for themselves and the others are
/// numbered from U+0100. Added tokens may have any other character, and are then plain text.
std::string from_byte_level(const std::string& token) {
  static const std::vector<int> kByteOf = [] {
    std::vector<int> byte_of(256, -1);
    for (int byte = 0; byte < 256; ++byte) {
      const bool printable = (byte > 0x20 && byte < 0x7F) || (byte > 0xA0 && byte != 0xAD);
      (printable ? byte_of[byte] : byte_of.emplace_back()) = byte;
    }
    return byte_of;
  }();
  std::string bytes;
  for (std::size_t at = 0; at < token.size(); ++at) {
    std::size_t code_point = static_cast<unsigned char>(token[at]);
    if (code_point >= 0xE0) return token;
    if (code_point >= 0x80) code_point = (code_point & 0x1F) << 6 | (token[++at] & 0x3F);
    if (code_point >= kByteOf.size() || kByteOf[code_point] < 0) return token;
    bytes += static_cast<char>(kByteOf[code_point]);
  }
  return bytes;
}

/// What a tokenizer's `decoder` does to a single token.
class PieceDecoder {
 public:
  PieceDecoder(const json& decoder, const std::string& label) {
    if (!decoder.is_null()) add(decoder, label);
  }

  [[nodiscard]] std::string decode(std::string token) const {
    if (byte_fallback_ && token.size() == 6 && token.starts_with("<0x") && token.ends_with('>')) {
      std::uint8_t byte = 0;
      if (std::from_chars(&token[3], &token[5], byte, 16).ptr == &token[5]) return {static_cast<char>(byte)};
    }
    for (const auto& [from, to] : replacements_) {
      for (auto at = token.find(from); !from.empty() && at != std::string::npos;
           at = token.find(from, at + to.size())) {
        token.replace(at, from.size(), to);
      }
    }
    return byte_level_ ? from_byte_level(token) : token;
  }

 private:
  void add(const json& step, const std::string& label) {
    const std::string type = step.at("type");
    if (type == "Sequence") {
      for (const json& inner : step.at("decoders")) add(inner, label);
    } else if (type == "ByteLevel") {
      byte_level_ = true;
    } else if (type == "ByteFallback") {
      byte_fallback_ = true;
    } else if (type == "Metaspace") {
      replacements_.emplace_back(step.at("replacement"), " ");
    } else if (type == "Replace") {
      replacements_.emplace_back(step.at("pattern").at("String"), step.at("content"));
    } else if (type != "Fuse" && type != "Strip") {  // These two act on a whole text, and a reply continues one.
      throw CheckpointError(concat(label, " has the decoder ", quote(type),
                                   ". Trelliq reads byte-level and SentencePiece tokenizers: use the model's own."));
    }
  }

  bool byte_level_ = false;
  bool byte_fallback_ = false;
  std::vector<std::pair<std::string, std::string>> replacements_;
};

json read_if_present(const std::filesystem::path& path) {
  std::error_code ignored;
  return exists(symlink_status(path, ignored)) ? read_json_object(path) : json::object();
}

/// Null if there is none.
json eos_text(const json& settings, const std::filesystem::path& folder) {
  json eos = settings.value("eos_token", json());
  if (eos.is_null()) eos = read_if_present(folder / "special_tokens_map.json").value("eos_token", json());
  return eos.is_object() ? eos.value("content", json()) : eos;
}

Vocabulary parse(const json& tokenizer, const json& settings, const json& eos, int limit, const std::string& label) {
  const PieceDecoder decoder(tokenizer.value("decoder", json()), label);
  Vocabulary vocabulary;
  const auto add = [&](std::int64_t id, const std::string& token, bool special) {
    if (id < 0 || id >= limit) return;
    if (id >= std::ssize(vocabulary.pieces)) vocabulary.pieces.resize(id + 1);
    vocabulary.pieces[id] = special ? "" : decoder.decode(token);
    if (special) vocabulary.special_tokens[token] = static_cast<TokenId>(id);
    if (eos.is_string() && token == eos.get_ref<const std::string&>()) vocabulary.eos = static_cast<TokenId>(id);
  };
  const auto id_of = [](const json& id) { return id.is_number_integer() ? id.get<std::int64_t>() : -1; };
  const json& tokens = tokenizer.at("model").at("vocab");
  if (tokens.is_array()) {  // Unigram: [token, score] in the order of their ids.
    for (std::int64_t id = 0; const json& entry : tokens) add(id++, entry.at(0), false);
  } else {
    for (auto entry = tokens.begin(); entry != tokens.end(); ++entry) add(id_of(*entry), entry.key(), false);
  }
  // Fine-tunes often declare their control tokens only in the settings.
  const json declared = settings.value("added_tokens_decoder", json());
  for (auto entry = declared.begin(); entry != declared.end(); ++entry) {
    std::int64_t id = -1;
    std::from_chars(entry.key().data(), entry.key().data() + entry.key().size(), id);
    add(id, entry->at("content"), entry->value("special", false));
  }
  for (const json& added : tokenizer.value("added_tokens", json::array())) {
    add(id_of(added.at("id")), added.at("content"), added.value("special", false));
  }
  return vocabulary;
}

}  // namespace

Vocabulary Vocabulary::read(const std::filesystem::path& folder, int limit) {
  const std::filesystem::path path = folder / "tokenizer.json";
  if (std::error_code ignored; !exists(symlink_status(path, ignored))) return {};
  const std::string label = quote(path.string());
  try {
    const json settings = read_if_present(folder / "tokenizer_config.json");
    return parse(read_json_object(path), settings, eos_text(settings, folder), limit, label);
  } catch (const json::exception& error) {
    throw CheckpointError(concat(label, " or the tokenizer_config.json beside it is malformed: ", quote(error.what()),
                                 ". Download it again."));
  }
}

}  // namespace trelliq
