// A Llama model on Treadle, which continues one sequence greedily.
#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <treadle/treadle.hpp>
#include <vector>

#include "checkpoint.h"
#include "device.h"

namespace decoder {

class Model {
 public:
  Model(Device& device, Config config, const Weights& weights);

  // Gives `accept` up to `count` new tokens, until it returns false. Returns the mean seconds of
  // the steps after the prompt's, or 0 if there were none.
  double generate(std::span<const int32_t> prompt, int count,
                  const std::function<bool(int32_t)>& accept);

 private:
  struct Layer {
    treadle::Tensor attention_norm, qkv, projection, mlp_norm, gate, up, down;
  };
  struct State;

  State start(std::span<const int32_t> prompt, int64_t capacity);
  void step(const State& state, int64_t count, const treadle::Launch& launch);
  template <class Call>
  void forward(const State& state, int64_t count, const Call& call) const;

  size_t bytes(int64_t elements) const { return elements * dtype_.bits / 8; }

  Device& device_;
  treadle::Context context_;
  Config config_;
  treadle_dtype dtype_;  // of the weights, the activations and the cache
  treadle::Tensor embeddings_, final_norm_, head_;
  std::vector<Layer> layers_;
};

}  // namespace decoder
