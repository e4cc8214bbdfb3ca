#include "quantize/dense_weights.hpp"
#include "quantize/expert_rows.hpp"
#include "quantize/tape.hpp"

namespace trelliq::quantize {
namespace {

/// For each of an expert's users.
struct ExpertGradient {
  Grid at_input;
  std::vector<float> at_log_weight;
};

ExpertGradient pull_back_expert(const Tape& tape, const Workshop& shop, const op::Experts& experts, int expert,
                                const Users& users, ConstGridView gradient) {
  const MatrixId first = experts.first_matrix + 3 * expert;
  const Grid gate_weights = read_weights(shop, tape.program.matrices[first]);
  const Grid up_weights = read_weights(shop, tape.program.matrices[first + 1]);
  const Grid in = gather(tape.values.at(experts.in), users.tokens);
  const Grid gate = shop.product(in, turned(gate_weights));
  const Grid up = shop.product(in, turned(up_weights));
  const Grid inner = gated(shop, experts.activation, gate, up);

  Grid at_output = gather(gradient, users.tokens);
  for (int user = 0; user < users.size(); ++user) scale_by(at_output[user], users.weights[user]);
  const Grid at_inner = shop.product(at_output, read_weights(shop, tape.program.matrices[first + 2]));
  Grid at_gate(gate.rows(), gate.columns());
  Grid at_up(gate.rows(), gate.columns());
  pull_back_gate(shop, experts.activation, gate, up, at_inner, at_gate, at_up);
  tape.observe(shop, first, in, at_gate);
  tape.observe(shop, first + 1, in, at_up);
  tape.observe(shop, first + 2, inner, at_output);

  ExpertGradient result = {shop.product(at_gate, gate_weights), std::vector<float>(users.size())};
  shop.multiply({result.at_input, at_up, up_weights});
  for (int user = 0; user < users.size(); ++user) result.at_log_weight[user] = dot(at_inner[user], inner[user]);
  return result;
}

}  // namespace

void pull_back(Tape& tape, const op::Experts& experts, Grid& gradient) {
  const Grid& logits = tape.values.at(experts.router);
  const BufferId shared_gate = experts.shared_gate ? experts.shared_gate->buffer : experts.router;
  const std::vector<Users> users = users_of(experts, logits, tape.values.at(shared_gate));
  std::vector<ExpertGradient> results(users.size());
  for_each_expert(tape.shop, tape.program, experts, [&](int expert, const Workshop& own) {
    if (users[expert].size() > 0)
      results[expert] = pull_back_expert(tape, own, experts, expert, users[expert], gradient);
  });

  // In the experts' order, whichever thread had them. The choice itself has no gradient.
  const int routed = experts.routing.experts;
  Grid& at_logits = tape.gradients.at(experts.router);
  Grid shares(logits.rows(), routed);
  std::vector<float> totals(logits.rows());
  for (int expert = 0; expert < std::ssize(users); ++expert) {
    for (int user = 0; user < users[expert].size(); ++user) {
      const int token = users[expert].tokens[user];
      const float weight = users[expert].weights[user];
      const float at_log_weight = results[expert].at_log_weight[user];
      add_scaled(tape.gradients.at(experts.in)[token], results[expert].at_input[user]);
      if (expert < routed) {
        at_logits[token][expert] += at_log_weight;
        totals[token] += at_log_weight;
        shares[token][expert] = weight;
      } else if (experts.shared_gate) {
        tape.gradients.at(shared_gate)[token][experts.shared_gate->offset] += at_log_weight * (1 - weight);
      }
    }
  }
  tape.shop.for_each(logits.rows(), [&](int token) {
    if (!experts.routing.renormalize) {
      std::ranges::copy(logits[token].first(routed), shares[token].begin());
      softmax(shares[token]);
    }
    add_scaled(at_logits[token], shares[token], -totals[token]);
  });
}

}  // namespace trelliq::quantize
