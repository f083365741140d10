// Each operation's arguments, which treadle.h defines. Part of treadle.hpp.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <variant>
#include <vector>

#include "treadle/cpp/tensor.hpp"
#include "treadle/treadle.h"

namespace treadle {
inline namespace v0 {

enum class Align : uint8_t {
  bottom_right = TREADLE_ALIGN_BOTTOM_RIGHT,
  top_left = TREADLE_ALIGN_TOP_LEFT,
};

enum class Activation : uint8_t {
  none = TREADLE_ACTIVATION_NONE,
  sigmoid = TREADLE_ACTIVATION_SIGMOID,
  silu = TREADLE_ACTIVATION_SILU,
  gelu = TREADLE_ACTIVATION_GELU,
  gelu_tanh = TREADLE_ACTIVATION_GELU_TANH,
  gelu_quick = TREADLE_ACTIVATION_GELU_QUICK,
  relu = TREADLE_ACTIVATION_RELU,
  swiglu_oai = TREADLE_ACTIVATION_SWIGLU_OAI,
};

enum class Precision : uint8_t {
  exact = TREADLE_PRECISION_EXACT,
  tf32 = TREADLE_PRECISION_TF32,
  narrow = TREADLE_PRECISION_NARROW,
};

enum class Gate : uint8_t {
  second = TREADLE_GATE_SECOND,
  first = TREADLE_GATE_FIRST,
  even = TREADLE_GATE_EVEN,
};

enum class GgufType : uint8_t {
  q4_0 = TREADLE_GGUF_Q4_0,
  q5_0 = TREADLE_GGUF_Q5_0,
  q8_0 = TREADLE_GGUF_Q8_0,
  q4_k = TREADLE_GGUF_Q4_K,
  q5_k = TREADLE_GGUF_Q5_K,
  q6_k = TREADLE_GGUF_Q6_K,
};

enum class Codebook : uint8_t {
  three_inst = TREADLE_CODEBOOK_3INST,
  mcg = TREADLE_CODEBOOK_MCG,
  mul1 = TREADLE_CODEBOOK_MUL1,
};

// An empty optional takes treadle.h's default. Every member has an initialiser, so that compilers
// do not warn of the ones that a call omits.
// NOLINTBEGIN(readability-redundant-member-init)

struct Quantization {
  Tensor scales{};
  CacheFormat format = CacheFormat::plain;
  bool rotated = false;
};

struct AttentionArgs {
  Tensor q{}, k{}, v{}, out{}, lse{}, cu_seqlens_q{}, cu_seqlens_k{};
  std::optional<double> scale{};
  bool causal = false;
  Align align = Align::bottom_right;
  int64_t window_left = TREADLE_WINDOW_OPEN, window_right = TREADLE_WINDOW_OPEN;
  int64_t q_offset = 0, k_offset = 0;
  Tensor q_lengths{}, kv_lengths{}, kv_starts{};
  double softcap = 0;
  Tensor alibi_slopes{}, bias{}, mask{}, block_mask{};
  std::array<int64_t, 2> block_size{128, 128};
  Tensor sinks{};
  double dropout = 0;
  uint64_t seed = 0;
  Tensor seed_tensor{};
  treadle_dtype out_dtype{};
  Tensor page_table{};
  Quantization k_quantization{}, v_quantization{};
  int64_t num_splits = 0;
  bool batch_invariant = false, deterministic = false;
  const char* kernel = nullptr;
};

// For `plan(context, AttentionProbsArgs{args})`.
struct AttentionProbsArgs : AttentionArgs {};

struct AttentionBackwardArgs {
  AttentionArgs forward{};  // the call that wrote its `out` and `lse`
  Tensor d_out{}, d_lse{}, dq{}, dk{}, dv{}, d_bias{}, d_sinks{};
  const char* kernel = nullptr;
};

struct MergeAttentionArgs {
  std::vector<Tensor> outs{}, lses{};
  Tensor out{}, lse{};
  const char* kernel = nullptr;
};

struct RopeArgs {
  Tensor x{}, cos{}, sin{}, positions{}, out{};
  bool interleaved = false;
  const char* kernel = nullptr;
};

struct CacheAppendArgs {
  Tensor k{}, v{}, k_cache{}, v_cache{}, slots{}, q{}, cos{}, sin{}, positions{};
  Quantization k_quantization{}, v_quantization{};
  bool interleaved = false;
  const char* kernel = nullptr;
};

struct MatmulArgs {
  Tensor a{}, b{}, bias{}, out{};
  double alpha = 1, beta = 0;
  Activation activation = Activation::none;
  Precision precision = Precision::exact;
  const char* kernel = nullptr;
};

struct GgufWeight {
  Tensor blocks{};
  GgufType type{};
};

struct Exl3Weight {
  Tensor trellis{}, suh{}, svh{};
  Codebook codebook = Codebook::three_inst;
  uint32_t multiplier = 0;
  int64_t out_features = 0, in_features = 0;
};

using Weight = std::variant<Tensor, GgufWeight, Exl3Weight>;

struct DequantizeArgs {
  Weight weight{};
  Tensor out{};
  bool rotated = false;
  const char* kernel = nullptr;
};

struct LinearArgs {
  Tensor x{};
  Weight weight{};
  Tensor bias{}, out{};
  Precision precision = Precision::exact;
  const char* kernel = nullptr;
};

struct GatedLinearArgs {
  Tensor x{};
  Weight w_gate{}, w_up{};
  Tensor out{};
  Activation activation = Activation::silu;
  Precision precision = Precision::exact;
  std::optional<double> alpha{}, limit{};
  const char* kernel = nullptr;
};

struct HadamardArgs {
  Tensor x{}, pre{}, post{}, out{};
  int64_t block = 0;
  double scale = 1;
  Tensor base{};
  bool transpose = false;
  const char* kernel = nullptr;
};

struct HadamardPairArgs {
  std::array<Tensor, 2> x{}, pre{}, post{}, out{};
  int64_t block = 0;
  double scale = 1;
  Tensor base{};
  bool transpose = false;
  const char* kernel = nullptr;
};

struct HadamardQuantizeArgs {
  Tensor x{}, pre{}, values{}, scales{};
  int64_t block = 0;
  const char* kernel = nullptr;
};

struct GluArgs {
  Tensor x{}, out{};
  int64_t dim = -1;
  Activation activation = Activation::sigmoid;
  Gate gate = Gate::second;
  std::optional<double> alpha{}, limit{};
  const char* kernel = nullptr;
};

struct GatedArgs {
  Tensor gate{}, value{}, out{};
  Activation activation = Activation::silu;
  std::optional<double> alpha{}, limit{};
  const char* kernel = nullptr;
};

struct RmsNormArgs {
  Tensor x{}, weight{}, residual{}, out{};
  std::optional<double> eps{};
  double weight_offset = 0;
  const char* kernel = nullptr;
};

struct MergeAttentionBackwardArgs {
  MergeAttentionArgs forward{};
  Tensor d_out{}, d_lse{};
  std::vector<Tensor> d_outs{}, d_lses{};
  const char* kernel = nullptr;
};

struct RopeBackwardArgs {
  RopeArgs forward{};
  Tensor d_out{}, dx{};
  const char* kernel = nullptr;
};

struct GluBackwardArgs {
  GluArgs forward{};
  Tensor d_out{}, dx{};
  const char* kernel = nullptr;
};

struct GatedBackwardArgs {
  GatedArgs forward{};
  Tensor d_out{}, d_gate{}, d_value{};
  const char* kernel = nullptr;
};

struct RmsNormBackwardArgs {
  RmsNormArgs forward{};
  Tensor d_out{}, d_residual{}, dx{}, d_weight{};
  const char* kernel = nullptr;
};

// NOLINTEND(readability-redundant-member-init)

}  // namespace v0
}  // namespace treadle
