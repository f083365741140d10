#include "model.h"

#include <algorithm>
#include <chrono>
#include <cmath>
#include <string>
#include <utility>

namespace decoder {
namespace {

using treadle::Tensor;

// A GPU runs this many steps before the host looks at their tokens, so it seldom waits for one.
constexpr int gpu_steps_ahead = 16;

template <class T>
T* allocate(Device& device, int64_t count) {
  return reinterpret_cast<T*>(device.allocate(count * sizeof(T)));
}

template <class T>
T* upload(Device& device, const std::vector<T>& values) {
  T* memory = allocate<T>(device, std::ssize(values));
  device.copy(memory, values.data(), values.size() * sizeof(T));
  device.wait();
  return memory;
}

}  // namespace

Model::Model(Device& device, Config config, const Weights& weights)
    : device_(device), context_(device.id()), config_(std::move(config)), dtype_(weights.dtype) {
  const int64_t hidden = config_.hidden, intermediate = config_.intermediate;
  const int64_t q_width = config_.heads * config_.head_dim;
  const int64_t kv_width = config_.kv_heads * config_.head_dim;
  const auto vector = [&](const std::string& name) {
    std::byte* data = device.allocate(bytes(hidden));
    weights.read(name + ".weight", {hidden}, data);
    return Tensor(data, dtype_, {hidden}, device.id());
  };
  const auto matrix = [&](const std::string& name, int64_t rows, int64_t columns) {
    std::byte* data = device.allocate(bytes(rows * columns));
    weights.read(name + ".weight", {rows, columns}, data);
    return Tensor(data, dtype_, {rows, columns}, device.id());
  };

  // One weight holds the rows of all three, so that they take one launch.
  const auto fused_qkv = [&](const std::string& prefix) {
    std::byte* data = device.allocate(bytes((q_width + 2 * kv_width) * hidden));
    int64_t rows = 0;
    for (const auto& [name, width] :
         {std::pair{"q", q_width}, std::pair{"k", kv_width}, std::pair{"v", kv_width}}) {
      weights.read(prefix + name + "_proj.weight", {width, hidden}, data + bytes(rows * hidden));
      rows += width;
    }
    return Tensor(data, dtype_, {rows, hidden}, device.id());
  };

  embeddings_ = matrix("model.embed_tokens", config_.vocabulary, hidden);
  for (int64_t index = 0; index < config_.layers; ++index) {
    const std::string layer = "model.layers." + std::to_string(index) + ".";
    layers_.push_back({.attention_norm = vector(layer + "input_layernorm"),
                       .qkv = fused_qkv(layer + "self_attn."),
                       .projection = matrix(layer + "self_attn.o_proj", hidden, q_width),
                       .mlp_norm = vector(layer + "post_attention_layernorm"),
                       .gate = matrix(layer + "mlp.gate_proj", intermediate, hidden),
                       .up = matrix(layer + "mlp.up_proj", intermediate, hidden),
                       .down = matrix(layer + "mlp.down_proj", hidden, intermediate)});
  }
  final_norm_ = vector("model.norm");
  head_ = config_.tied_embeddings ? embeddings_ : matrix("lm_head", config_.vocabulary, hidden);
}

// One sequence's memory. The activations have a row for each token of the prompt.
struct Model::State {
  struct Cache {
    Tensor keys, values;  // one page: [1, capacity, KV heads, head size]
  };

  Sequence sequence;
  Tensor cos, sin;  // [capacity, head size / 2]
  std::vector<Cache> caches;
  std::byte *x, *residual, *qkv, *attended, *gated;
  float* logits;
};

Model::State Model::start(std::span<const int32_t> prompt, int64_t capacity) {
  const int64_t rows = std::ssize(prompt), head_dim = config_.head_dim;
  std::vector<int32_t> tokens(prompt.begin(), prompt.end());
  tokens.resize(capacity);

  const auto angles = [&](double (*function)(double)) {
    std::vector<float> table;
    for (int64_t position = 0; position < capacity; ++position) {
      for (const double rate : config_.frequencies) table.push_back(function(position * rate));
    }
    return Tensor(upload(device_, table), treadle::float32,
                  {capacity, std::ssize(config_.frequencies)}, device_.id());
  };
  const auto page = [&] {
    return Tensor(device_.allocate(bytes(capacity * config_.kv_heads * head_dim)), dtype_,
                  {1, capacity, config_.kv_heads, head_dim}, device_.id());
  };
  std::vector<State::Cache> caches(layers_.size());
  for (State::Cache& cache : caches) cache = {page(), page()};

  return {.sequence = {.tokens = upload(device_, tokens),
                       .length = upload(device_, std::vector{static_cast<int32_t>(rows)}),
                       .positions = allocate<int32_t>(device_, rows)},
          .cos = angles([](double angle) { return std::cos(angle); }),
          .sin = angles([](double angle) { return std::sin(angle); }),
          .caches = caches,
          .x = device_.allocate(bytes(rows * config_.hidden)),
          .residual = device_.allocate(bytes(rows * config_.hidden)),
          .qkv = device_.allocate(bytes(rows * (config_.heads + 2 * config_.kv_heads) * head_dim)),
          .attended = device_.allocate(bytes(rows * config_.heads * head_dim)),
          .gated = device_.allocate(bytes(rows * config_.intermediate)),
          .logits = allocate<float>(device_, config_.vocabulary)};
}

// From the embeddings of `count` tokens, in the residual, to the last one's logits. Each operation
// goes to `call` with its arguments, to be planned or run.
template <class Call>
void Model::forward(const State& state, int64_t count, const Call& call) const {
  using namespace treadle;
  const treadle_device on = device_.id();
  const int64_t hidden = config_.hidden, heads = config_.heads, kv_heads = config_.kv_heads;
  const int64_t head_dim = config_.head_dim, qkv_width = (heads + 2 * kv_heads) * head_dim;

  const Tensor x(state.x, dtype_, {count, hidden}, on);
  const Tensor residual(state.residual, dtype_, {count, hidden}, on);
  const Tensor qkv(state.qkv, dtype_, {count, qkv_width}, on);
  const Tensor attended(state.attended, dtype_, {1, count, heads, head_dim}, on);
  const Tensor attended_rows(state.attended, dtype_, {count, heads * head_dim}, on);
  const Tensor gated(state.gated, dtype_, {count, config_.intermediate}, on);
  const Tensor positions(state.sequence.positions, int32, {1, count}, on);
  const Tensor length(state.sequence.length, int32, {1}, on);
  const auto heads_of_qkv = [&](int64_t first, int64_t size) {
    return Tensor(state.qkv + bytes(first * head_dim), dtype_, {1, count, size, head_dim}, on)
        .with_strides({count * qkv_width, qkv_width, head_dim, 1});
  };
  const Tensor q = heads_of_qkv(0, heads);
  const Tensor k = heads_of_qkv(heads, kv_heads);
  const Tensor v = heads_of_qkv(heads + kv_heads, kv_heads);

  // residual += x, and x = the normalised sum
  const auto add_and_normalise = [&](const Tensor& weight) {
    call(rms_norm,
         RmsNormArgs{
             .x = x, .weight = weight, .residual = residual, .out = x, .eps = config_.norm_eps});
  };

  for (size_t index = 0; index < layers_.size(); ++index) {
    const Layer& layer = layers_[index];
    const State::Cache& cache = state.caches[index];

    if (index == 0) {
      call(rms_norm,
           RmsNormArgs{
               .x = residual, .weight = layer.attention_norm, .out = x, .eps = config_.norm_eps});
    } else {
      add_and_normalise(layer.attention_norm);
    }
    call(linear, LinearArgs{.x = x, .weight = layer.qkv, .out = qkv});
    call(cache_append, CacheAppendArgs{.k = k,
                                       .v = v,
                                       .k_cache = cache.keys,
                                       .v_cache = cache.values,
                                       .slots = positions,
                                       .q = q,
                                       .cos = state.cos,
                                       .sin = state.sin,
                                       .positions = positions});
    call(attention, AttentionArgs{.q = q,
                                  .k = cache.keys,
                                  .v = cache.values,
                                  .out = attended,
                                  .causal = true,
                                  .window_left = config_.window - 1,
                                  .kv_lengths = length});
    call(linear, LinearArgs{.x = attended_rows, .weight = layer.projection, .out = x});

    add_and_normalise(layer.mlp_norm);
    call(gated_linear,
         GatedLinearArgs{.x = x, .w_gate = layer.gate, .w_up = layer.up, .out = gated});
    call(linear, LinearArgs{.x = gated, .weight = layer.down, .out = x});
  }

  add_and_normalise(final_norm_);
  const Tensor last(state.x + bytes((count - 1) * hidden), dtype_, {1, hidden}, on);
  const Tensor logits(state.logits, float32, {1, config_.vocabulary}, on);
  call(linear, LinearArgs{.x = last, .weight = head_, .out = logits});
}

// Takes in the sequence's last `count` tokens, and appends one.
void Model::step(const State& state, int64_t count, const treadle::Launch& launch) {
  const auto* table = static_cast<const std::byte*>(embeddings_.view().data);
  device_.embed(state.sequence, count, table, bytes(config_.hidden), state.residual);
  forward(state, count,
          [&](auto operation, const auto& args) { operation(context_, args, launch); });
  device_.choose(state.sequence, state.logits, config_.vocabulary);
}

double Model::generate(std::span<const int32_t> prompt, int count,
                       const std::function<bool(int32_t)>& accept) {
  const auto is_known = [&](int32_t token) { return token >= 0 && token < config_.vocabulary; };
  if (prompt.empty() || !std::ranges::all_of(prompt, is_known)) {
    throw std::invalid_argument("the prompt needs one or more tokens, each from 0 to " +
                                std::to_string(config_.vocabulary - 1));
  }
  const int64_t rows = std::ssize(prompt);
  if (rows + count > config_.context) {
    throw std::invalid_argument("the prompt and the new tokens come to " +
                                std::to_string(rows + count) + ", but the model's context holds " +
                                std::to_string(config_.context));
  }
  if (count < 1) return 0;
  const State state = start(prompt, rows + count);

  // One workspace serves all calls, since they share a stream.
  size_t workspace_bytes = 0;
  const auto plan = [&](auto /*operation*/, const auto& args) {
    workspace_bytes = std::max(workspace_bytes, treadle::plan(context_, args).workspace_bytes);
  };
  forward(state, rows, plan);
  forward(state, 1, plan);
  const treadle::Launch launch{device_.stream(), device_.allocate(workspace_bytes),
                               workspace_bytes};

  step(state, rows, launch);
  const std::function<void()> next_step = device_.record([&] { step(state, 1, launch); });
  device_.wait();

  const int steps_ahead = device_.id().type == TREADLE_CUDA ? gpu_steps_ahead : 1;
  const auto began = std::chrono::steady_clock::now();
  std::vector<int32_t> fresh(1);  // the tokens that `accept` has not seen
  int steps = 0;
  while (!fresh.empty()) {
    const int32_t* end = state.sequence.tokens + rows + 1 + steps;
    device_.copy(fresh.data(), end - fresh.size(), fresh.size() * sizeof(int32_t));
    context_.check(device_.stream());  // waits, and reports any bad index that a kernel met
    if (!std::ranges::all_of(fresh, accept)) break;

    fresh.resize(std::min(steps_ahead, count - 1 - steps));
    for (size_t i = 0; i < fresh.size(); ++i, ++steps) next_step();
  }
  const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - began;
  return steps > 0 ? elapsed.count() / steps : 0;
}

}  // namespace decoder
