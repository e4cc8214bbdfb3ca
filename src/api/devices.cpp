#include "api/devices.hpp"

#include <algorithm>
#include <utility>

#include "backends/cuda/cuda_backend.hpp"
#include "core/text.hpp"
#include "trelliq/error.hpp"

namespace trelliq {
namespace {

constexpr std::size_t kMaxDevices = 64;

std::vector<std::string> names_in(const std::string& list) {
  std::vector<std::string> names(1);
  for (const char letter : list) {
    if (letter == ',') {
      names.emplace_back();
    } else if (letter != ' ' || !names.back().empty()) {
      names.back() += letter;
    }
  }
  return names;
}

void check_amounts(const PlacementOptions& options) {
  if (std::ranges::any_of(options.budgets, [](std::int64_t bytes) { return bytes < 0; })) {
    throw ArgumentError("A device's budget can't be negative. Give 0 to leave the device out.");
  }
  if (std::ranges::any_of(options.layers, [](int count) { return count < 0; })) {
    throw ArgumentError("The layer split has a negative number. Give 0 or more layers for each device.");
  }
  if (options.further_reserve < 0) throw ArgumentError("A reserve for every device can't be negative.");
  if (options.cpu_experts < 0) {
    throw ArgumentError(concat("cpu_experts must be 0 or more, not ", options.cpu_experts, "."));
  }
}

std::string counted(std::size_t count, const char* noun) { return concat(count, " ", noun, count == 1 ? "" : "s"); }

}  // namespace

int gpu_count() { return cuda::gpu_count(); }

bool Device::shares_memory_with(const Device& other) const {
  return backend->name() == other.backend->name() || (backend->uses_host_memory() && other.backend->uses_host_memory());
}

std::int64_t Device::room() const {
  const std::int64_t free = backend->free_memory() - reserve;
  return std::min(free, budget.value_or(free));
}

DeviceChoice::DeviceChoice(const DeviceOptions& device, const PlacementOptions& placement, Machine machine)
    : device_(device), placement_(placement), machine_(std::move(machine)) {
  check_amounts(placement);
  if (device.device == "auto" || device.device == "cuda") {
    open_numbered();
  } else {
    open_named(names_in(device.device));
  }
  if (workers_.empty()) {
    throw ArgumentError(
        "The budgets and reserves leave out every device. Give one a budget above 0, and a reserve of 0 or more.");
  }
}

void DeviceChoice::open_named(const std::vector<std::string>& names) {
  if (names.size() > kMaxDevices) {
    throw ArgumentError(concat("A model runs on at most ", kMaxDevices, " devices, not ", names.size(), "."));
  }
  const bool exact = !placement_.layers.empty();
  const auto check_count = [&](std::size_t count, bool matches, const char* noun) {
    if (matches) return;
    throw ArgumentError(concat(quote(device_.device), " names ", counted(names.size(), "device"), ", and there ",
                               count == 1 ? "is " : "are ", counted(count, noun), ". Give one for each, in order."));
  };
  // The CPU that follows GPUs only takes what they leave, so it needs no budget.
  const std::size_t budgets = placement_.budgets.size();
  const bool spares_cpu = budgets + 1 == names.size() && names.back() == "cpu" && names.front() != "cpu";
  check_count(budgets, budgets == 0 || budgets == names.size() || spares_cpu, "budget");
  check_count(placement_.reserves.size(), placement_.reserves.size() <= names.size(), "reserve");
  check_count(placement_.layers.size(), !exact || placement_.layers.size() == names.size(), "layer count");

  for (std::size_t place = 0; place < names.size(); ++place) {
    if (names[place] == "auto") throw ArgumentError("A list of devices takes cpu and cuda:N, and not auto.");
    if (is_left_out(place) && exact) {
      throw ArgumentError(concat("The layer split counts ", quote(names[place]),
                                 ", which its budget or reserve leaves out. Take it out of the lists."));
    }
    if (!is_left_out(place)) workers_.push_back(open(names[place], place));
    if (is_left_out(place) && names[place] == "cpu") placement_.offload = false;
  }
  if (const auto cpu = std::ranges::find_if(workers_, &Device::is_cpu); cpu != workers_.end()) host_ = *cpu;
  if (!exact && !std::ranges::all_of(workers_, &Device::is_cpu)) {
    std::erase_if(workers_, [](const DevicePointer& worker) { return worker->is_cpu(); });
  }
  listed_ = workers_.size() > 1;
}

void DeviceChoice::open_numbered() {
  if (!placement_.layers.empty()) {
    throw ArgumentError("A layer split needs its devices named, as in the device cuda:0,cuda:1.");
  }
  const auto gpus = static_cast<std::size_t>(machine_.gpus());
  const std::vector<std::int64_t>& budgets = placement_.budgets;
  for (std::size_t gpu = gpus; gpu < budgets.size(); ++gpu) {
    if (is_left_out(gpu)) continue;
    throw DeviceError(concat("There is a budget of ", format_bytes(budgets[gpu]), " for cuda:", gpu,
                             ", but this machine has ", counted(gpus, "GPU"), " that Trelliq can use. ",
                             gpus == 0 ? "Leave the budgets out, or use the device cpu." : "Give one for each."));
  }
  if (gpus == 0) {
    if (budgets.empty()) workers_.push_back(host_ = open(device_.device, std::nullopt));
    return;
  }
  for (std::size_t gpu = 0; gpu < (budgets.empty() ? gpus : std::min(gpus, budgets.size())); ++gpu) {
    if (!is_left_out(gpu)) unopened_gpus_.push_back(static_cast<int>(gpu));
  }
  std::exception_ptr first_failure;
  while (workers_.empty() && !unopened_gpus_.empty()) {
    if (const std::exception_ptr failure = open_next_gpu(); !first_failure) first_failure = failure;
  }
  if (workers_.empty() && first_failure) std::rethrow_exception(first_failure);
}

std::exception_ptr DeviceChoice::open_next_gpu() try {
  const int gpu = unopened_gpus_.front();
  unopened_gpus_.pop_front();
  workers_.push_back(open(concat("cuda:", gpu), gpu));
  return nullptr;
} catch (const Error&) {
  if (!placement_.budgets.empty()) throw;
  return std::current_exception();
}

bool DeviceChoice::is_left_out(std::size_t place) const {
  return (place < placement_.budgets.size() && placement_.budgets[place] == 0) ||
         (place < placement_.reserves.size() && placement_.reserves[place] < 0);
}

DevicePointer DeviceChoice::open(const std::string& name, std::optional<std::size_t> place) const {
  auto device = std::make_shared<Device>();
  device->backend = machine_.open({name, device_.kernels, device_.threads});
  if (place && *place < placement_.budgets.size()) device->budget = placement_.budgets[*place];
  if (place)
    device->reserve = *place < placement_.reserves.size() ? placement_.reserves[*place] : placement_.further_reserve;
  return device;
}

const std::vector<DevicePointer>& DeviceChoice::workers() {
  while (!unopened_gpus_.empty()) open_next_gpu();
  return workers_;
}

bool DeviceChoice::can_offload() const {
  const Device& first = *first_worker();
  if (!placement_.offload || !placement_.layers.empty() || first.is_cpu()) return false;
  return !first.backend->uses_host_memory() || first.budget.has_value();
}

const DevicePointer& DeviceChoice::host() {
  if (!host_) host_ = open("cpu", std::nullopt);
  return host_;
}

}  // namespace trelliq
