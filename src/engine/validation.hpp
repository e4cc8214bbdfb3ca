#pragma once

#include <span>
#include <string>

#include "checkpoint/vocabulary.hpp"
#include "engine/job.hpp"
#include "trelliq/model.hpp"

namespace trelliq {

/// Throws ArgumentError unless there are 1 to `context - reserved` tokens, all in the vocabulary.
void check_prompt(std::span<const TokenId> prompt, const std::string& name, int vocab_size, int context, int reserved);

/// Checks a request, and fills in its defaults.
JobSettings resolve_request(Request request, const std::string& prompt_name, const ModelInfo& model,
                            const Vocabulary& vocabulary, int context, const MediaRules& media = {});

}  // namespace trelliq
