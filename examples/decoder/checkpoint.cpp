#include "checkpoint.h"

#include <algorithm>
#include <cmath>
#include <fstream>
#include <map>
#include <nlohmann/json.hpp>
#include <numbers>
#include <numeric>
#include <set>
#include <sstream>

namespace decoder {
namespace {

using nlohmann::json;
using std::filesystem::path;

template <class... Parts>
void require(bool condition, const Parts&... message) {
  if (!condition) throw std::runtime_error((std::ostringstream() << ... << message).str());
}

// Calls `read` with the file's stream, and puts the file's name before any error.
template <class Read>
auto with_file(const path& file, const Read& read) {
  try {
    std::ifstream stream(file, std::ios::binary);
    require(stream.is_open(), "cannot be opened");
    return read(stream);
  } catch (const std::exception& error) {
    throw std::runtime_error(file.string() + ": " + error.what());
  }
}

// ---- config.json -------------------------------------------------------------------------------

// Transformers 5 writes `rope_parameters`, and earlier versions `rope_theta` and `rope_scaling`.
std::vector<double> rope_frequencies(const json& settings, int64_t head_dim) {
  const json rope =
      settings.value("rope_scaling", settings.value("rope_parameters", json::object()));
  const double theta = rope.value("rope_theta", settings.value("rope_theta", 10000.0));
  const std::string type = rope.value("rope_type", rope.value("type", "default"));
  require(type == "default" || type == "llama3", "rope_type is ", type,
          ", but must be default or llama3");

  std::vector<double> frequencies;
  for (int64_t channel = 0; channel < head_dim; channel += 2) {
    double frequency = std::pow(theta, -static_cast<double>(channel) / head_dim);
    if (type == "llama3") {  // slows the pairs that turn only a few times in the original context
      const double context = rope.at("original_max_position_embeddings");
      const double turns = context * frequency / (2 * std::numbers::pi);
      const double low = rope.at("low_freq_factor"), high = rope.at("high_freq_factor");
      const double kept = std::clamp((turns - low) / (high - low), 0.0, 1.0);
      frequency *= std::lerp(1 / rope.at("factor").get<double>(), 1.0, kept);
    }
    require(std::isfinite(frequency), "the rope settings give a frequency of ", frequency);
    frequencies.push_back(frequency);
  }
  return frequencies;
}

Config parse_config(std::istream& stream) {
  const json given = json::parse(stream);
  json settings = json::object();
  settings.merge_patch(given);  // drops the nulls, which stand for defaults

  const std::string type = settings.value("model_type", "missing");
  require(type == "llama" || type == "mistral", "model_type is ", type,
          ", but must be llama or mistral");
  const std::string activation = settings.value("hidden_act", "silu");
  require(activation == "silu", "hidden_act is ", activation, ", but must be silu");
  for (const char* key : {"attention_bias", "mlp_bias", "quantization_config"}) {
    require(settings.value(key, json(false)) == false, key, " is set, but is not supported");
  }

  const auto size = [&](const char* key, int64_t otherwise = 0) {
    constexpr int64_t limit = 1 << 20;  // so that a product of three sizes, in bytes, fits 64 bits
    const json value = settings.value(key, json(otherwise));
    require(value.is_number_integer() && value >= 1 && value <= limit, key,
            " must be given, from 1 to ", limit);
    return value.get<int64_t>();
  };
  const bool has_window = type == "mistral" && !given.at("sliding_window").is_null();
  Config config{.vocabulary = size("vocab_size"),
                .hidden = size("hidden_size"),
                .intermediate = size("intermediate_size"),
                .layers = size("num_hidden_layers"),
                .heads = size("num_attention_heads"),
                .kv_heads = size("num_key_value_heads", size("num_attention_heads")),
                .head_dim = size("head_dim", size("hidden_size") / size("num_attention_heads")),
                .context = size("max_position_embeddings"),
                .window = size(has_window ? "sliding_window" : "max_position_embeddings"),
                .norm_eps = settings.value("rms_norm_eps", 1e-6),
                .tied_embeddings = settings.value("tie_word_embeddings", false)};
  config.frequencies = rope_frequencies(settings, config.head_dim);
  return config;
}

// ---- safetensors -------------------------------------------------------------------------------

struct Entry {
  path file;
  std::string dtype;
  Shape shape;
  uint64_t offset, bytes;
};
using Entries = std::map<std::string, Entry>;

// A file is the length of its header (8 bytes, little-endian), that JSON header, and the data.
Entries parse_header(const path& file, std::istream& stream) {
  const uint64_t file_bytes = std::filesystem::file_size(file);
  uint64_t header_bytes = 0;
  stream.read(reinterpret_cast<char*>(&header_bytes), sizeof header_bytes);
  require(stream && header_bytes <= file_bytes - sizeof header_bytes,
          "is truncated, or is not a safetensors file");
  std::string text(header_bytes, ' ');
  stream.read(text.data(), std::ssize(text));

  Entries entries;
  const uint64_t start = sizeof header_bytes + header_bytes;
  const json header = json::parse(text);
  for (const auto& [name, fields] : header.items()) {
    if (name == "__metadata__") continue;
    const uint64_t begin = fields.at("data_offsets").at(0), end = fields.at("data_offsets").at(1);
    require(begin <= end && end <= file_bytes - start, "is truncated: ", name, " takes bytes ",
            begin, " to ", end, " of its data, which has ", file_bytes - start);
    entries[name] = {file, fields.at("dtype"), fields.at("shape"), start + begin, end - begin};
  }
  return entries;
}

std::set<std::string> shard_names(const path& folder) {
  const path index = folder / "model.safetensors.index.json";
  if (exists(folder / "model.safetensors") || !exists(index)) return {"model.safetensors"};
  return with_file(index, [](std::istream& stream) {
    const json files = json::parse(stream).at("weight_map");
    return std::set<std::string>(files.begin(), files.end());
  });
}

const Entry& find(const Entries& entries, const std::string& name) {
  require(entries.contains(name), "the checkpoint has no tensor ", name);
  return entries.at(name);
}

}  // namespace

Config read_config(const path& file) { return with_file(file, parse_config); }

Weights open_weights(const path& folder, Device& device) {
  Entries entries;
  for (const std::string& name : shard_names(folder)) {
    const path file = folder / name;
    entries.merge(
        with_file(file, [&](std::istream& stream) { return parse_header(file, stream); }));
  }

  const std::map<std::string, treadle_dtype> dtypes{{"BF16", {TREADLE_BFLOAT, 16, 1}},
                                                    {"F16", {TREADLE_FLOAT, 16, 1}},
                                                    {"F32", {TREADLE_FLOAT, 32, 1}}};
  const std::string type = find(entries, "model.embed_tokens.weight").dtype;
  require(dtypes.contains(type), "the embeddings are ", type, ", but must be BF16, F16 or F32");
  const treadle_dtype dtype = dtypes.at(type);

  const auto read = [=, &device](const std::string& name, const Shape& shape, std::byte* to) {
    const Entry& entry = find(entries, name);
    require(entry.dtype == type, name, " is ", entry.dtype, ", but the embeddings are ", type);
    require(entry.shape == shape, name, " has shape ", json(entry.shape),
            ", but config.json implies ", json(shape));
    const uint64_t bytes =
        std::accumulate(shape.begin(), shape.end(), int64_t{dtype.bits / 8}, std::multiplies());
    require(entry.bytes == bytes, name, " has ", entry.bytes, " bytes, but needs ", bytes);

    const std::unique_ptr<char[]> buffer(new char[bytes]);
    with_file(entry.file, [&](std::istream& stream) {
      require(stream.seekg(entry.offset).read(buffer.get(), bytes).good(), "cannot be read");
    });
    device.copy(to, buffer.get(), bytes);
    device.wait();
  };
  return {dtype, read};
}

}  // namespace decoder
