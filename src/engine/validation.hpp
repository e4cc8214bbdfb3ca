#pragma once

#include <span>

#include "checkpoint/vocabulary.hpp"
#include "engine/job.hpp"
#include "trelliq/model.hpp"

namespace trelliq {

/// Throws ArgumentError unless there are 1 to `context - reserved` tokens, all in the vocabulary.
void check_prompt(std::span<const TokenId> prompt, int vocab_size, int context, int reserved);

void check_sampling(const Sampling& sampling);

/// Checks a request, and fills in its defaults.
JobSettings resolve_request(const Request& request, const ModelInfo& model, const Vocabulary& vocabulary, int context);

}  // namespace trelliq
