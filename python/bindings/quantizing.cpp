#include "quantizing.hpp"

#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "gil.hpp"
#include "trelliq/trelliq.hpp"

namespace trelliq::python {
namespace {

namespace nb = nanobind;
using namespace nb::literals;
using Path = std::filesystem::path;

// The work runs on the caller's thread without the GIL, which each callback takes back for a moment.

OnProgress reporting_to(nb::handle report, ReleasedGil& gil) {
  return [report, &gil](const StageProgress& now) {
    gil.check_signals();
    gil.holding([&] { report(now.stage, now.done, now.total); });
  };
}

template <class... Arguments>
TokenRows rows_from(nb::handle text, ReleasedGil& gil, Arguments... arguments) {
  TokenRows rows;
  gil.holding([&] { rows = nb::cast<TokenRows>(text(arguments...)); });
  return rows;
}

ModelInfo convert_model(const Path& source, const Path& output, ConvertOptions options, nb::handle text,
                        nb::handle on_plan, nb::handle report) {
  ReleasedGil gil;
  options.on_plan = [&](const ConversionPlan& plan) { gil.holding([&] { on_plan(plan.bits, plan.file_bytes); }); };
  options.progress = reporting_to(report, gil);
  if (!text.is_none())
    options.calibration.text = [&](int rows, int row_tokens) { return rows_from(text, gil, rows, row_tokens); };
  return convert(source, output, options);
}

Evaluation evaluate_models(const std::vector<Path>& models, const std::optional<Path>& reference,
                           const DeviceOptions& device, nb::handle text, nb::handle report) {
  ReleasedGil gil;
  return evaluate(models, [&] { return rows_from(text, gil); },
                  {reference.value_or(""), device, reporting_to(report, gil)});
}

TokenRows write_text(const Path& model, const TokenRows& openings, int rows, int row_tokens, std::uint64_t seed,
                     const DeviceOptions& device, nb::handle report) {
  ReleasedGil gil;
  return write_rows(model, {openings, rows, row_tokens, seed, device, reporting_to(report, gil)});
}

}  // namespace

void bind_quantizing(nb::module_& module) {
  nb::class_<Fit>(module, "Fit")
      .def(nb::init<std::int64_t, int, std::string>(), "memory"_a, "context"_a, "cache_type"_a);

  nb::class_<Calibration>(module, "Calibration")
      .def_rw("rows", &Calibration::rows, nb::arg().none())
      .def_rw("row_tokens", &Calibration::row_tokens)
      .def_rw("openings", &Calibration::openings)
      .def_rw("name", &Calibration::name);

  nb::class_<ConvertOptions>(module, "ConvertOptions")
      .def(nb::init<>())
      .def_rw("bits", &ConvertOptions::bits, nb::arg().none())
      .def_rw("fit", &ConvertOptions::fit, nb::arg().none())
      .def_rw("mix", &ConvertOptions::mix)
      .def_rw("head_bits", &ConvertOptions::head_bits)
      .def_rw("mtp_bits", &ConvertOptions::mtp_bits)
      .def_rw("half_rates", &ConvertOptions::half_rates)
      .def_rw("embedding_bits", &ConvertOptions::embedding_bits)
      .def_rw("tower_bits", &ConvertOptions::tower_bits)
      .def_rw("calibration", &ConvertOptions::calibration)
      .def_rw("seed", &ConvertOptions::seed)
      .def_rw("shard_bytes", &ConvertOptions::shard_bytes)
      .def_rw("device", &ConvertOptions::device);

  nb::class_<Divergence>(module, "Divergence")
      .def_ro("mean", &Divergence::mean)
      .def_ro("median", &Divergence::median)
      .def_ro("percentile_99", &Divergence::percentile_99)
      .def_ro("top1_agreement", &Divergence::top1_agreement);

  nb::class_<Score>(module, "Score")
      .def_ro("bits_per_weight", &Score::bits_per_weight)
      .def_ro("file_bytes", &Score::file_bytes)
      .def_ro("perplexity", &Score::perplexity)
      .def_ro("divergence", &Score::divergence);

  nb::class_<Evaluation>(module, "Evaluation")
      .def_ro("tokens", &Evaluation::tokens)
      .def_ro("reference", &Evaluation::reference)
      .def_ro("models", &Evaluation::models);

  module.def("check_text_size", &check_text_size, "rows"_a, "row_tokens"_a);
  module.def("check_conversion", &check_conversion, "output"_a, "options"_a);
  module.def("convert", &convert_model, "source"_a, "output"_a, "options"_a, "text"_a.none(), "on_plan"_a, "report"_a);
  module.def("evaluate", &evaluate_models, "models"_a, "reference"_a.none(), "device"_a, "text"_a, "report"_a);
  module.def("write_rows", &write_text, "model"_a, "openings"_a, "rows"_a, "row_tokens"_a, "seed"_a, "device"_a,
             "report"_a);
}

}  // namespace trelliq::python
