#include "api/drafter.hpp"

#include <algorithm>
#include <utility>

#include "core/text.hpp"
#include "trelliq/error.hpp"

namespace trelliq {
namespace {

/// Each token's piece, or for a special one its name.
std::vector<std::string> token_texts(const Vocabulary& vocabulary) {
  std::vector<std::string> texts = vocabulary.pieces;
  for (const auto& [name, token] : vocabulary.special_tokens) texts.at(token) = name;
  return texts;
}

/// Empty if there is none that shows. Heads are padded differently, so their widths count only for want of tokenizers.
std::string vocabulary_difference(const Vocabulary& draft, int draft_width, const Model::State& target) {
  const std::vector<std::string> theirs = token_texts(draft);
  const std::vector<std::string> ours = token_texts(target.vocabulary);
  const bool comparable = !theirs.empty() && !ours.empty();
  const std::int64_t draft_size = comparable ? std::ssize(theirs) : draft_width;
  const std::int64_t size = comparable ? std::ssize(ours) : target.info.vocab_size;
  if (draft_size != size) return concat("it has ", draft_size, " tokens, and the model ", size);
  if (!comparable) return {};
  const auto [its, own] = std::ranges::mismatch(theirs, ours);
  if (own == ours.end()) return {};
  return concat("its token ", own - ours.begin(), " is ", quote(*its), ", and the model's ", quote(*own));
}

}  // namespace

Drafter choose_drafter(const ModelOptions& options, bool has_mtp) {
  const bool separate = !options.draft_model.empty();
  if (options.drafter == Drafter::kAuto) return separate ? Drafter::kModel : has_mtp ? Drafter::kMtp : Drafter::kOff;
  if (separate != (options.drafter == Drafter::kModel)) {
    throw ArgumentError(separate ? "A draft_model was given with another drafter. Leave one of them out."
                                 : "Drafter::kModel needs a draft_model. Give its folder.");
  }
  return options.drafter;
}

Model::State::DraftModel prepare_draft_model(const std::filesystem::path& folder, const Model::State& target) try {
  const Checkpoint checkpoint = Checkpoint::open(folder);
  const ModelSpec spec = read_model_spec(checkpoint.config);
  const std::string difference =
      vocabulary_difference(Vocabulary::read(folder, spec.vocab_size), spec.vocab_size, target);
  if (!difference.empty()) {
    throw ArgumentError(concat("The draft model ", quote(folder.string()), " has another vocabulary: ", difference,
                               ". Use a small model of the same family, or draft with \"ngram\"."));
  }
  Program program = lower(spec, checkpoint);
  program.longest_span = target.program.longest_span;  // It repeats the target's steps.
  return {.program = std::move(program), .max_context = spec.max_context};
} catch (const CheckpointError& error) {
  throw CheckpointError(concat("For the draft model: ", error.what()));
}

}  // namespace trelliq
