#include "requests.hpp"

#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include "constraint.hpp"
#include "gil.hpp"
#include "trelliq/trelliq.hpp"
#include "waker.hpp"

namespace nb = nanobind;
using namespace nb::literals;

namespace trelliq::python {
namespace {

void bind_sampling(nb::module_& module) {
  nb::class_<TokenBias>(module, "TokenBias").def(nb::init<TokenId, float>(), "token"_a, "bias"_a);

  nb::class_<Dry>(module, "Dry")
      .def_rw("multiplier", &Dry::multiplier)
      .def_rw("base", &Dry::base)
      .def_rw("allowed_length", &Dry::allowed_length)
      .def_rw("range", &Dry::range)
      .def_rw("breakers", &Dry::breakers);

  nb::class_<Xtc>(module, "Xtc")
      .def(nb::init<float, float, std::optional<std::vector<TokenId>>>(), "probability"_a, "threshold"_a,
           "spared"_a.none())
      .def_rw("probability", &Xtc::probability)
      .def_rw("threshold", &Xtc::threshold);

  nb::class_<step::LogitBias>(module, "LogitBias").def(nb::init<std::vector<TokenBias>>(), "biases"_a);
  nb::class_<step::RepetitionPenalty>(module, "RepetitionPenalty")
      .def(nb::init<float, std::optional<int>, int>(), "penalty"_a, "window"_a.none(), "decay"_a);
  nb::class_<step::CountPenalty>(module, "CountPenalty")
      .def(nb::init<float, float, std::optional<int>, int>(), "presence"_a, "frequency"_a, "window"_a.none(),
           "decay"_a);
  nb::class_<step::Temperature>(module, "Temperature").def(nb::init<float>(), "temperature"_a);
  nb::class_<step::TopK>(module, "TopK").def(nb::init<int>(), "k"_a);
  nb::class_<step::TopP>(module, "TopP").def(nb::init<float, bool>(), "p"_a, "keep_crossing"_a);
  nb::class_<step::MinP>(module, "MinP").def(nb::init<float>(), "p"_a);
  nb::class_<step::TypicalP>(module, "TypicalP").def(nb::init<float>(), "p"_a);

  nb::class_<AdaptiveP>(module, "AdaptiveP").def_rw("target", &AdaptiveP::target).def_rw("decay", &AdaptiveP::decay);

  nb::class_<Sampling>(module, "Sampling")
      .def_rw("temperature", &Sampling::temperature)
      .def_rw("top_k", &Sampling::top_k)
      .def_rw("top_p", &Sampling::top_p)
      .def_rw("min_p", &Sampling::min_p)
      .def_rw("typical_p", &Sampling::typical_p)
      .def_rw("repetition_penalty", &Sampling::repetition_penalty)
      .def_rw("presence_penalty", &Sampling::presence_penalty)
      .def_rw("frequency_penalty", &Sampling::frequency_penalty)
      .def_rw("penalty_range", &Sampling::penalty_range)
      .def_rw("penalty_decay", &Sampling::penalty_decay)
      .def_rw("dry", &Sampling::dry)
      .def_rw("xtc", &Sampling::xtc)
      .def_rw("adaptive_p", &Sampling::adaptive_p)
      .def_rw("logit_bias", &Sampling::logit_bias)
      .def_rw("banned_tokens", &Sampling::banned_tokens)
      .def_rw("order", &Sampling::order)
      .def_rw("steps", &Sampling::steps);
}

Request request_for(Request request, std::vector<TokenId> prompt, std::vector<Media> media, nb::object constraint) {
  request.media = std::move(media);
  request.prompt = std::move(prompt);
  if (!constraint.is_none()) request.constraint = PythonConstraint(std::move(constraint));
  return request;
}

template <std::vector<std::vector<TokenLogprob>> Event::* kLists>
auto as_pairs(const Event& event) {
  std::vector<std::vector<std::pair<TokenId, float>>> lists;
  for (const auto& top : event.*kLists) {
    auto& pairs = lists.emplace_back();
    for (const auto [token, logprob] : top) pairs.emplace_back(token, logprob);
  }
  return lists;
}

const char* finish_name(FinishReason reason) {
  switch (reason) {
    case FinishReason::kStop:
      return "stop";
    case FinishReason::kLength:
      return "length";
    case FinishReason::kCancelled:
      return "cancelled";
  }
  throw Error("Unknown finish reason.");
}

/// The text that each token made certain, and then what was held back until the end.
nb::list texts_of(const Event& event) {
  nb::list texts;
  std::size_t start = 0;
  for (const std::size_t end : event.text_ends) {
    texts.append(nb::str(event.text.data() + start, end - start));
    start = end;
  }
  texts.append(nb::str(event.text.data() + start, event.text.size() - start));
  return texts;
}

nb::ndarray<nb::numpy, float, nb::ndim<2>> drawn_logits(Event& event) {
  const std::size_t rows = event.tokens.size();
  return {event.logits.data(), {rows, rows == 0 ? 0 : event.logits.size() / rows}};
}

/// It keeps the GIL, which is slow to get back from a busy thread.
std::optional<Event> poll_event(Generation& generation) {
  return generation.ready() ? generation.next() : std::nullopt;
}

std::optional<Event> next_event(Generation& generation) {
  ReleasedGil gil;
  while (!generation.ready(kSignalInterval)) gil.check_signals();
  return generation.next();
}

Event all_events(Generation& generation) {
  ReleasedGil gil;
  return generation.finish([&] { gil.check_signals(); });
}

void wake(Generation& generation, const Waker& waker, std::int64_t key, bool at_end) {
  at_end ? generation.when_finished(waker.signal(key)) : generation.when_ready(waker.signal(key));
}

}  // namespace

void bind_requests(nb::module_& module) {
  bind_sampling(module);
  module.attr("MAX_TOP_LOGPROBS") = kMaxTopLogprobs;

  nb::class_<LoopRule>(module, "LoopRule").def(nb::init<int, int>(), "window"_a, "repeats"_a);

  nb::class_<Request>(module, "Request")
      .def(nb::init<>())
      .def_rw("max_tokens", &Request::max_tokens)
      .def_rw("sampling", &Request::sampling)
      .def_rw("seed", &Request::seed)
      .def_rw("stop_tokens", &Request::stop_tokens)
      .def_rw("stop_strings", &Request::stop_strings)
      .def_rw("ignore_eos", &Request::ignore_eos)
      .def_rw("min_tokens", &Request::min_tokens)
      .def_rw("banned_strings", &Request::banned_strings)
      .def_rw("token_healing", &Request::token_healing)
      .def_rw("logprobs", &Request::logprobs)
      .def_rw("prompt_logprobs", &Request::prompt_logprobs)
      .def_rw("top_logprobs", &Request::top_logprobs)
      .def_rw("stop_on_loop", &Request::stop_on_loop)
      .def_rw("special_text", &Request::special_text)
      .def_rw("logits", &Request::logits)
      .def_rw("progress", &Request::progress)
      .def("for_prompt", &request_for, "prompt"_a, "media"_a, "constraint"_a.none());

  nb::class_<Usage>(module, "Usage")
      .def_ro("prompt_tokens", &Usage::prompt_tokens)
      .def_ro("cached_tokens", &Usage::cached_tokens)
      .def_ro("computed_tokens", &Usage::computed_tokens)
      .def_ro("generated_tokens", &Usage::generated_tokens)
      .def_ro("queued_seconds", &Usage::queued_seconds)
      .def_ro("proposed_drafts", &Usage::proposed_drafts)
      .def_ro("accepted_drafts", &Usage::accepted_drafts)
      .def_ro("first_token_seconds", &Usage::first_token_seconds)
      .def_ro("decode_seconds", &Usage::decode_seconds);

  nb::enum_<StopCause>(module, "StopCause")
      .value("token", StopCause::kToken)
      .value("string", StopCause::kString)
      .value("constraint", StopCause::kConstraint)
      .value("loop", StopCause::kLoop);

  nb::class_<Event>(module, "Event")
      .def_ro("tokens", &Event::tokens)
      .def_ro("logprobs", &Event::logprobs)
      .def_ro("prompt_logprobs", &Event::prompt_logprobs)
      .def_ro("text", &Event::text)
      .def_ro("usage", &Event::usage)
      .def_ro("stop_cause", &Event::stop_cause)
      .def_ro("stop_string", &Event::stop_string)
      .def_prop_ro("texts", &texts_of)
      .def_prop_ro("logits", &drawn_logits, nb::rv_policy::reference_internal)
      .def_prop_ro("top_logprobs", &as_pairs<&Event::top_logprobs>)
      .def_prop_ro("prompt_top_logprobs", &as_pairs<&Event::prompt_top_logprobs>)
      .def_prop_ro("finish", [](const Event& event) {
        return event.finish ? std::optional<std::string>(finish_name(*event.finish)) : std::nullopt;
      });

  nb::class_<Waker>(module, "Waker")
      .def(nb::init<>())
      .def("fileno", &Waker::fileno)
      .def("wait", &Waker::wait, "milliseconds"_a, nb::call_guard<ReleasedGil>())
      .def("take", &Waker::take);

  nb::class_<Generation>(module, "Generation")
      .def("next", &next_event)
      .def("poll", &poll_event)
      .def(
          "force", [](Generation& self, const std::vector<TokenId>& tokens) { self.force(tokens); }, "tokens"_a)
      .def("finish", &all_events)
      .def("wake", &wake, "waker"_a, "key"_a, "at_end"_a)
      .def("cancel", &Generation::cancel);
}

}  // namespace trelliq::python
