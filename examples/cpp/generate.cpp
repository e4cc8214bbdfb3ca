// Continues a prompt of token ids, printing the text as it comes.

#include <exception>
#include <iostream>
#include <string>
#include <trelliq/trelliq.hpp>

int main(int argc, char** argv) {
  if (argc < 3) {
    std::cerr << "Usage: generate MODEL_FOLDER TOKEN_ID...\n";
    return 2;
  }
  try {
    trelliq::Request request{.max_tokens = 64, .sampling = {.temperature = 0}};
    for (int i = 2; i < argc; ++i) request.prompt.push_back(std::stoi(argv[i]));

    const trelliq::Model model = trelliq::Model::load(argv[1]);
    trelliq::Engine engine(model, trelliq::Cache(model, {.context = 2048}));
    trelliq::Generation generation = engine.submit(request);
    while (const auto event = generation.next()) std::cout << event->text << std::flush;
    std::cout << '\n';
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
