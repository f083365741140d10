// Token ids in, and token ids out.
#include <charconv>
#include <iostream>
#include <set>
#include <string>

#include "model.h"

namespace {

constexpr const char* usage =
    "usage: treadle_decoder [--gpu] [--tokens COUNT] [--stop ID]... FOLDER ID...";

struct Options {
  bool on_gpu = false;
  int count = 64;
  std::set<int32_t> stops;
  std::filesystem::path folder;
  std::vector<int32_t> prompt;
};

int32_t number(const std::string& word) {
  int32_t value = 0;
  const auto [end, error] = std::from_chars(word.data(), word.data() + word.size(), value);
  if (error == std::errc() && *end == '\0' && value >= 0) return value;
  throw std::invalid_argument("'" + word + "' is not a count or a token id\n" + usage);
}

Options parse(const std::vector<std::string>& words) {
  Options options;
  for (auto word = words.begin(); word != words.end(); ++word) {
    const bool has_value = word + 1 != words.end();
    if (*word == "--gpu") {
      options.on_gpu = true;
    } else if (*word == "--tokens" && has_value) {
      options.count = number(*++word);
    } else if (*word == "--stop" && has_value) {
      options.stops.insert(number(*++word));
    } else if (options.folder.empty() && !word->starts_with("-")) {
      options.folder = *word;
    } else if (options.folder.empty()) {
      throw std::invalid_argument(usage);
    } else {
      options.prompt.push_back(number(*word));
    }
  }
  if (options.prompt.empty()) throw std::invalid_argument(usage);
  return options;
}

}  // namespace

int main(int argc, char** argv) try {
  using namespace decoder;
  const Options options = parse({argv + 1, argv + argc});
  const Config config = read_config(options.folder / "config.json");
  const std::unique_ptr<Device> device = options.on_gpu ? open_gpu() : open_cpu();
  Model model(*device, config, open_weights(options.folder, *device));

  const double seconds = model.generate(options.prompt, options.count, [&](int32_t token) {
    std::cout << token << '\n' << std::flush;
    return !options.stops.contains(token);
  });
  if (seconds > 0) std::cerr << 1 / seconds << " tokens/s\n";
  return 0;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
