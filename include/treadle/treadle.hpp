// Header-only C++20 over the C ABI. treadle.h says what each argument means.
//
//   const treadle::Context context;
//   treadle::attention(context, {.q = q, .k = k, .v = v, .out = out, .causal = true});
#pragma once

#include <algorithm>
#include <any>
#include <array>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <memory>
#include <optional>
#include <span>
#include <stdexcept>
#include <string>
#include <variant>
#include <vector>

#include "treadle/treadle.h"

// The inline namespace keeps these names apart from the library's own.
namespace treadle {
inline namespace v0 {

class Error : public std::runtime_error {
 public:
  Error(treadle_status status, const std::string& message)
      : std::runtime_error(message), status_(status) {}
  treadle_status status() const { return status_; }

 private:
  treadle_status status_;
};

// Throws this thread's latest error unless `status` is TREADLE_OK.
inline void throw_if_failed(treadle_status status) {
  if (status != TREADLE_OK) throw Error(status, treadle_last_error());
}

// ---- Tensors -----------------------------------------------------------------------------------

inline constexpr treadle_device cpu{TREADLE_CPU, 0};
constexpr treadle_device cuda(int32_t index = 0) { return {TREADLE_CUDA, index}; }

// Of a KV cache. It precedes the dtypes, since GCC would otherwise say that its int8 shadows
// theirs.
enum class Format : uint8_t {
  plain = TREADLE_CACHE_PLAIN,
  int8 = TREADLE_CACHE_INT8,
  int4 = TREADLE_CACHE_INT4,
  fp8 = TREADLE_CACHE_FP8,
};

inline constexpr treadle_dtype float16{TREADLE_FLOAT, 16, 1};
inline constexpr treadle_dtype bfloat16{TREADLE_BFLOAT, 16, 1};
inline constexpr treadle_dtype float32{TREADLE_FLOAT, 32, 1};
inline constexpr treadle_dtype float8_e4m3fn{TREADLE_FLOAT8_E4M3FN, 8, 1};
inline constexpr treadle_dtype int8{TREADLE_INT, 8, 1};
inline constexpr treadle_dtype uint8{TREADLE_UINT, 8, 1};
inline constexpr treadle_dtype int16{TREADLE_INT, 16, 1};
inline constexpr treadle_dtype int32{TREADLE_INT, 32, 1};
inline constexpr treadle_dtype int64{TREADLE_INT, 64, 1};
inline constexpr treadle_dtype boolean{TREADLE_BOOL, 8, 1};

// A shape, or strides in elements.
class Sizes {
 public:
  Sizes() = default;
  Sizes(std::initializer_list<int64_t> sizes) : Sizes(std::span(sizes.begin(), sizes.size())) {}
  explicit Sizes(std::span<const int64_t> sizes) : count_(static_cast<int32_t>(sizes.size())) {
    if (sizes.size() > values_.size()) {
      throw Error(TREADLE_INVALID_VALUE, "a tensor has " + std::to_string(sizes.size()) +
                                             " axes, but the limit is " +
                                             std::to_string(values_.size()));
    }
    std::copy(sizes.begin(), sizes.end(), values_.begin());
  }

  const int64_t* data() const { return values_.data(); }
  int32_t size() const { return count_; }

 private:
  std::array<int64_t, TREADLE_MAX_RANK> values_{};
  int32_t count_ = 0;
};

// A view that borrows its elements and owns its shape. The default one is an absent tensor.
class Tensor {
 public:
  Tensor() = default;

  // Dense, last axis fastest.
  Tensor(const void* data, treadle_dtype dtype, const Sizes& shape, treadle_device device = cpu)
      : data_(data), device_(device), dtype_(dtype), shape_(shape) {}

  Tensor with_strides(const Sizes& strides) const {
    if (strides.size() != shape_.size()) {
      throw Error(TREADLE_INVALID_VALUE, "a tensor has " + std::to_string(shape_.size()) +
                                             " axes, but " + std::to_string(strides.size()) +
                                             " strides");
    }
    Tensor strided = *this;
    strided.strides_ = strides;
    return strided;
  }

  explicit operator bool() const { return dtype_.bits != 0; }

  // The C struct, which points into this object.
  treadle_tensor view() const {
    // One struct serves inputs and outputs; the library writes only to the latter.
    void* data = const_cast<void*>(data_);  // NOLINT(cppcoreguidelines-pro-type-const-cast)
    const int64_t* strides = strides_.size() > 0 ? strides_.data() : nullptr;
    return {data, device_, shape_.size(), dtype_, shape_.data(), strides, 0};
  }

 private:
  const void* data_ = nullptr;
  treadle_device device_ = cpu;
  treadle_dtype dtype_{};
  Sizes shape_;
  Sizes strides_;
};

// ---- Contexts and launches ---------------------------------------------------------------------

// Thread-safe and movable. Work launched through it must finish before it is destroyed.
class Context {
 public:
  // No `threads` follows the host program's OpenMP setting.
  explicit Context(treadle_device device = cpu, int64_t threads = 0) {
    treadle_context_options options;
    treadle_context_options_init(&options, sizeof options);
    options.threads = threads;
    treadle_context* created = nullptr;
    throw_if_failed(treadle_context_create(device, &options, &created));
    handle_.reset(created);
  }

  treadle_context* get() const { return handle_.get(); }

  treadle_device_info info() const {
    treadle_device_info info{};
    info.struct_size = sizeof info;
    throw_if_failed(treadle_context_info(get(), &info));
    return info;
  }

  // The kernels of "attention", "linear" and so on that this device can run, best first.
  std::vector<const char*> kernels(const char* operation) const {
    std::vector<const char*> names;
    for (const char* name = nullptr;; names.push_back(name)) {
      throw_if_failed(treadle_kernel_name(get(), operation, names.size(), &name));
      if (name == nullptr) return names;
    }
  }

  // Waits for the stream, and throws if a GPU kernel met a bad index.
  void check(void* stream = nullptr) const { throw_if_failed(treadle_check(get(), stream)); }

 private:
  struct Destroy {
    void operator()(treadle_context* context) const { treadle_context_destroy(context); }
  };
  std::unique_ptr<treadle_context, Destroy> handle_;
};

struct Launch {
  void* stream = nullptr;
  void* workspace = nullptr;
  size_t workspace_bytes = 0;
};

// ---- Arguments ---------------------------------------------------------------------------------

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

// Every member has an initialiser, so that compilers do not warn of the ones that a call omits.
// NOLINTBEGIN(readability-redundant-member-init)

struct Quantization {
  Tensor scales{};
  Format format = Format::plain;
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

namespace detail {

// Holds the C views of one call's tensors.
class Views {
 public:
  const treadle_tensor* operator()(const Tensor& tensor) {
    return tensor ? &(views_.at(count_++) = tensor.view()) : nullptr;
  }

  treadle_quantization operator()(const Quantization& given) {
    return {(*this)(given.scales), static_cast<int32_t>(given.format), given.rotated ? 1 : 0};
  }

  const treadle_tensor* operator()(const std::vector<Tensor>& tensors) {
    std::vector<treadle_tensor>& list = lists_.emplace_back();
    for (const Tensor& tensor : tensors) list.push_back(tensor.view());
    return list.data();
  }

  // Of these two, the one that a weight is not gives null.
  const treadle_tensor* dense(const Weight& weight) {
    const auto* tensor = std::get_if<Tensor>(&weight);
    return tensor != nullptr ? (*this)(*tensor) : nullptr;
  }

  const treadle_quantized_weight* quantized(const Weight& weight) {
    if (std::holds_alternative<Tensor>(weight)) return nullptr;
    treadle_quantized_weight& lowered = weights_.at(weight_count_++);
    lowered.struct_size = sizeof lowered;
    if (const auto* gguf = std::get_if<GgufWeight>(&weight)) {
      lowered.format = TREADLE_WEIGHT_GGUF;
      lowered.type = static_cast<int32_t>(gguf->type);
      lowered.data = (*this)(gguf->blocks);
      return &lowered;
    }
    const auto& exl3 = std::get<Exl3Weight>(weight);
    lowered.format = TREADLE_WEIGHT_EXL3;
    lowered.type = static_cast<int32_t>(exl3.codebook);
    lowered.data = (*this)(exl3.trellis);
    lowered.suh = (*this)(exl3.suh);
    lowered.svh = (*this)(exl3.svh);
    lowered.out_features = exl3.out_features;
    lowered.in_features = exl3.in_features;
    lowered.multiplier = exl3.multiplier;
    return &lowered;
  }

  // The forward call of a backward pass.
  template <class Args>
  const Args* keep(const Args& forward) {
    return &forward_.emplace<Args>(forward);
  }

 private:
  std::any forward_;
  std::array<treadle_tensor, 28> views_{};
  size_t count_ = 0;
  std::vector<std::vector<treadle_tensor>> lists_;
  std::array<treadle_quantized_weight, 2> weights_{};
  size_t weight_count_ = 0;
};

// An operation's C arguments, with its entry points.
template <class Args>
struct Call {
  Call(void (*init)(Args*, size_t),
       treadle_status (*plan_entry)(treadle_context*, const Args*, treadle_plan*),
       treadle_status (*run_entry)(treadle_context*, const Args*, const treadle_launch*))
      : plan(plan_entry), run(run_entry) {
    init(&args, sizeof args);
  }

  Args args{};
  treadle_status (*plan)(treadle_context*, const Args*, treadle_plan*);
  treadle_status (*run)(treadle_context*, const Args*, const treadle_launch*);
};

inline auto lower(const AttentionArgs& given, Views& view) {
  Call call(treadle_attention_args_init, treadle_attention_plan, treadle_attention);
  call.args.q = view(given.q);
  call.args.k = view(given.k);
  call.args.v = view(given.v);
  call.args.out = view(given.out);
  call.args.lse = view(given.lse);
  call.args.cu_seqlens_q = view(given.cu_seqlens_q);
  call.args.cu_seqlens_k = view(given.cu_seqlens_k);
  call.args.scale = given.scale.value_or(call.args.scale);
  call.args.causal = given.causal ? 1 : 0;
  call.args.align = static_cast<int32_t>(given.align);
  call.args.window_left = given.window_left;
  call.args.window_right = given.window_right;
  call.args.q_offset = given.q_offset;
  call.args.k_offset = given.k_offset;
  call.args.q_lengths = view(given.q_lengths);
  call.args.kv_lengths = view(given.kv_lengths);
  call.args.kv_starts = view(given.kv_starts);
  call.args.softcap = given.softcap;
  call.args.alibi_slopes = view(given.alibi_slopes);
  call.args.bias = view(given.bias);
  call.args.mask = view(given.mask);
  call.args.block_mask = view(given.block_mask);
  call.args.block_size[0] = given.block_size[0];
  call.args.block_size[1] = given.block_size[1];
  call.args.sinks = view(given.sinks);
  call.args.dropout = given.dropout;
  call.args.seed = given.seed;
  call.args.seed_tensor = view(given.seed_tensor);
  call.args.out_dtype = given.out_dtype;
  call.args.page_table = view(given.page_table);
  call.args.k_quantization = view(given.k_quantization);
  call.args.v_quantization = view(given.v_quantization);
  call.args.num_splits = given.num_splits;
  call.args.batch_invariant = given.batch_invariant ? 1 : 0;
  call.args.deterministic = given.deterministic ? 1 : 0;
  return call;
}

inline auto lower(const AttentionProbsArgs& given, Views& view) {
  Call call(treadle_attention_probs_args_init, treadle_attention_probs_plan,
            treadle_attention_probs);
  call.args = lower(static_cast<const AttentionArgs&>(given), view).args;
  return call;
}

inline auto lower(const AttentionBackwardArgs& given, Views& view) {
  Call call(treadle_attention_backward_args_init, treadle_attention_backward_plan,
            treadle_attention_backward);
  call.args.forward = view.keep(lower(given.forward, view).args);
  call.args.d_out = view(given.d_out);
  call.args.d_lse = view(given.d_lse);
  call.args.dq = view(given.dq);
  call.args.dk = view(given.dk);
  call.args.dv = view(given.dv);
  call.args.d_bias = view(given.d_bias);
  call.args.d_sinks = view(given.d_sinks);
  return call;
}

inline auto lower(const MergeAttentionArgs& given, Views& view) {
  if (given.outs.size() != given.lses.size()) {
    throw Error(TREADLE_INVALID_VALUE, "merge_attention: outs and lses differ in length");
  }
  Call call(treadle_merge_attention_args_init, treadle_merge_attention_plan,
            treadle_merge_attention);
  call.args.outs = view(given.outs);
  call.args.lses = view(given.lses);
  call.args.count = static_cast<int64_t>(given.outs.size());
  call.args.out = view(given.out);
  call.args.lse = view(given.lse);
  return call;
}

inline auto lower(const RopeArgs& given, Views& view) {
  Call call(treadle_rope_args_init, treadle_rope_plan, treadle_rope);
  call.args.x = view(given.x);
  call.args.cos = view(given.cos);
  call.args.sin = view(given.sin);
  call.args.positions = view(given.positions);
  call.args.out = view(given.out);
  call.args.interleaved = given.interleaved ? 1 : 0;
  return call;
}

inline auto lower(const CacheAppendArgs& given, Views& view) {
  Call call(treadle_cache_append_args_init, treadle_cache_append_plan, treadle_cache_append);
  call.args.k = view(given.k);
  call.args.v = view(given.v);
  call.args.k_cache = view(given.k_cache);
  call.args.v_cache = view(given.v_cache);
  call.args.slots = view(given.slots);
  call.args.q = view(given.q);
  call.args.cos = view(given.cos);
  call.args.sin = view(given.sin);
  call.args.positions = view(given.positions);
  call.args.k_quantization = view(given.k_quantization);
  call.args.v_quantization = view(given.v_quantization);
  call.args.interleaved = given.interleaved ? 1 : 0;
  return call;
}

inline auto lower(const MatmulArgs& given, Views& view) {
  Call call(treadle_matmul_args_init, treadle_matmul_plan, treadle_matmul);
  call.args.a = view(given.a);
  call.args.b = view(given.b);
  call.args.bias = view(given.bias);
  call.args.out = view(given.out);
  call.args.alpha = given.alpha;
  call.args.beta = given.beta;
  call.args.activation = static_cast<int32_t>(given.activation);
  call.args.precision = static_cast<int32_t>(given.precision);
  return call;
}

inline auto lower(const LinearArgs& given, Views& view) {
  Call call(treadle_linear_args_init, treadle_linear_plan, treadle_linear);
  call.args.x = view(given.x);
  call.args.weight = view.dense(given.weight);
  call.args.quantized_weight = view.quantized(given.weight);
  call.args.bias = view(given.bias);
  call.args.out = view(given.out);
  call.args.precision = static_cast<int32_t>(given.precision);
  return call;
}

inline auto lower(const GatedLinearArgs& given, Views& view) {
  Call call(treadle_gated_linear_args_init, treadle_gated_linear_plan, treadle_gated_linear);
  call.args.x = view(given.x);
  call.args.w_gate = view.dense(given.w_gate);
  call.args.w_up = view.dense(given.w_up);
  call.args.quantized_gate = view.quantized(given.w_gate);
  call.args.quantized_up = view.quantized(given.w_up);
  call.args.out = view(given.out);
  call.args.activation = static_cast<int32_t>(given.activation);
  call.args.precision = static_cast<int32_t>(given.precision);
  call.args.alpha = given.alpha.value_or(call.args.alpha);
  call.args.limit = given.limit.value_or(call.args.limit);
  return call;
}

inline auto lower(const DequantizeArgs& given, Views& view) {
  Call call(treadle_dequantize_args_init, treadle_dequantize_plan, treadle_dequantize);
  call.args.weight = view.quantized(given.weight);
  call.args.out = view(given.out);
  call.args.rotated = given.rotated ? 1 : 0;
  return call;
}

inline auto lower(const HadamardArgs& given, Views& view) {
  Call call(treadle_hadamard_args_init, treadle_hadamard_plan, treadle_hadamard);
  call.args.x = view(given.x);
  call.args.pre = view(given.pre);
  call.args.post = view(given.post);
  call.args.out = view(given.out);
  call.args.block = given.block;
  call.args.scale = given.scale;
  call.args.base = view(given.base);
  call.args.transpose = given.transpose ? 1 : 0;
  return call;
}

inline auto lower(const HadamardPairArgs& given, Views& view) {
  Call call(treadle_hadamard_pair_args_init, treadle_hadamard_pair_plan, treadle_hadamard_pair);
  for (size_t side = 0; side < 2; ++side) {
    call.args.x[side] = view(given.x[side]);
    call.args.pre[side] = view(given.pre[side]);
    call.args.post[side] = view(given.post[side]);
    call.args.out[side] = view(given.out[side]);
  }
  call.args.block = given.block;
  call.args.scale = given.scale;
  call.args.base = view(given.base);
  call.args.transpose = given.transpose ? 1 : 0;
  return call;
}

inline auto lower(const HadamardQuantizeArgs& given, Views& view) {
  Call call(treadle_hadamard_quantize_args_init, treadle_hadamard_quantize_plan,
            treadle_hadamard_quantize);
  call.args.x = view(given.x);
  call.args.pre = view(given.pre);
  call.args.values = view(given.values);
  call.args.scales = view(given.scales);
  call.args.block = given.block;
  return call;
}

inline auto lower(const GluArgs& given, Views& view) {
  Call call(treadle_glu_args_init, treadle_glu_plan, treadle_glu);
  call.args.x = view(given.x);
  call.args.out = view(given.out);
  call.args.dim = given.dim;
  call.args.activation = static_cast<int32_t>(given.activation);
  call.args.gate = static_cast<int32_t>(given.gate);
  call.args.alpha = given.alpha.value_or(call.args.alpha);
  call.args.limit = given.limit.value_or(call.args.limit);
  return call;
}

inline auto lower(const GatedArgs& given, Views& view) {
  Call call(treadle_gated_args_init, treadle_gated_plan, treadle_gated);
  call.args.gate = view(given.gate);
  call.args.value = view(given.value);
  call.args.out = view(given.out);
  call.args.activation = static_cast<int32_t>(given.activation);
  call.args.alpha = given.alpha.value_or(call.args.alpha);
  call.args.limit = given.limit.value_or(call.args.limit);
  return call;
}

inline auto lower(const RmsNormArgs& given, Views& view) {
  Call call(treadle_rms_norm_args_init, treadle_rms_norm_plan, treadle_rms_norm);
  call.args.x = view(given.x);
  call.args.weight = view(given.weight);
  call.args.residual = view(given.residual);
  call.args.out = view(given.out);
  call.args.eps = given.eps.value_or(call.args.eps);
  call.args.weight_offset = given.weight_offset;
  return call;
}

inline auto lower(const MergeAttentionBackwardArgs& given, Views& view) {
  const size_t count = given.forward.outs.size();
  if (given.d_outs.size() != count || given.d_lses.size() != count) {
    throw Error(TREADLE_INVALID_VALUE,
                "merge_attention_backward: d_outs and d_lses must be as long as outs");
  }
  Call call(treadle_merge_attention_backward_args_init, treadle_merge_attention_backward_plan,
            treadle_merge_attention_backward);
  call.args.forward = view.keep(lower(given.forward, view).args);
  call.args.d_out = view(given.d_out);
  call.args.d_lse = view(given.d_lse);
  call.args.d_outs = view(given.d_outs);
  call.args.d_lses = view(given.d_lses);
  return call;
}

inline auto lower(const RopeBackwardArgs& given, Views& view) {
  Call call(treadle_rope_backward_args_init, treadle_rope_backward_plan, treadle_rope_backward);
  call.args.forward = view.keep(lower(given.forward, view).args);
  call.args.d_out = view(given.d_out);
  call.args.dx = view(given.dx);
  return call;
}

inline auto lower(const GluBackwardArgs& given, Views& view) {
  Call call(treadle_glu_backward_args_init, treadle_glu_backward_plan, treadle_glu_backward);
  call.args.forward = view.keep(lower(given.forward, view).args);
  call.args.d_out = view(given.d_out);
  call.args.dx = view(given.dx);
  return call;
}

inline auto lower(const GatedBackwardArgs& given, Views& view) {
  Call call(treadle_gated_backward_args_init, treadle_gated_backward_plan, treadle_gated_backward);
  call.args.forward = view.keep(lower(given.forward, view).args);
  call.args.d_out = view(given.d_out);
  call.args.d_gate = view(given.d_gate);
  call.args.d_value = view(given.d_value);
  return call;
}

inline auto lower(const RmsNormBackwardArgs& given, Views& view) {
  Call call(treadle_rms_norm_backward_args_init, treadle_rms_norm_backward_plan,
            treadle_rms_norm_backward);
  call.args.forward = view.keep(lower(given.forward, view).args);
  call.args.d_out = view(given.d_out);
  call.args.d_residual = view(given.d_residual);
  call.args.dx = view(given.dx);
  call.args.d_weight = view(given.d_weight);
  return call;
}

template <class Args>
void run(const Context& context, const Args& args, const Launch& launch) {
  Views views;
  auto call = lower(args, views);
  call.args.kernel = args.kernel;
  const treadle_launch c_launch{sizeof c_launch, launch.stream, launch.workspace,
                                launch.workspace_bytes};
  throw_if_failed(call.run(context.get(), &call.args, &c_launch));
}

}  // namespace detail

// ---- Operations --------------------------------------------------------------------------------

// The kernel that a call would run, and its workspace. The tensors may have null data.
template <class Args>
treadle_plan plan(const Context& context, const Args& args) {
  detail::Views views;
  auto call = detail::lower(args, views);
  call.args.kernel = args.kernel;
  treadle_plan result{};
  result.struct_size = sizeof result;
  throw_if_failed(call.plan(context.get(), &call.args, &result));
  return result;
}

inline void attention(const Context& context, const AttentionArgs& args, Launch launch = {}) {
  detail::run(context, args, launch);
}

inline void attention_probs(const Context& context, const AttentionArgs& args, Launch launch = {}) {
  detail::run(context, AttentionProbsArgs{args}, launch);
}

inline void attention_backward(const Context& context, const AttentionBackwardArgs& args,
                               Launch launch = {}) {
  detail::run(context, args, launch);
}

inline void merge_attention(const Context& context, const MergeAttentionArgs& args,
                            Launch launch = {}) {
  detail::run(context, args, launch);
}

inline void rope(const Context& context, const RopeArgs& args, Launch launch = {}) {
  detail::run(context, args, launch);
}

inline void cache_append(const Context& context, const CacheAppendArgs& args, Launch launch = {}) {
  detail::run(context, args, launch);
}

inline void matmul(const Context& context, const MatmulArgs& args, Launch launch = {}) {
  detail::run(context, args, launch);
}

inline void linear(const Context& context, const LinearArgs& args, Launch launch = {}) {
  detail::run(context, args, launch);
}

inline void gated_linear(const Context& context, const GatedLinearArgs& args, Launch launch = {}) {
  detail::run(context, args, launch);
}

inline void dequantize(const Context& context, const DequantizeArgs& args, Launch launch = {}) {
  detail::run(context, args, launch);
}

inline void hadamard(const Context& context, const HadamardArgs& args, Launch launch = {}) {
  detail::run(context, args, launch);
}

inline void hadamard_pair(const Context& context, const HadamardPairArgs& args,
                          Launch launch = {}) {
  detail::run(context, args, launch);
}

inline void hadamard_quantize(const Context& context, const HadamardQuantizeArgs& args,
                              Launch launch = {}) {
  detail::run(context, args, launch);
}

inline void glu(const Context& context, const GluArgs& args, Launch launch = {}) {
  detail::run(context, args, launch);
}

inline void gated(const Context& context, const GatedArgs& args, Launch launch = {}) {
  detail::run(context, args, launch);
}

inline void rms_norm(const Context& context, const RmsNormArgs& args, Launch launch = {}) {
  detail::run(context, args, launch);
}

inline void merge_attention_backward(const Context& context, const MergeAttentionBackwardArgs& args,
                                     Launch launch = {}) {
  detail::run(context, args, launch);
}

inline void rope_backward(const Context& context, const RopeBackwardArgs& args,
                          Launch launch = {}) {
  detail::run(context, args, launch);
}

inline void glu_backward(const Context& context, const GluBackwardArgs& args, Launch launch = {}) {
  detail::run(context, args, launch);
}

inline void gated_backward(const Context& context, const GatedBackwardArgs& args,
                           Launch launch = {}) {
  detail::run(context, args, launch);
}

inline void rms_norm_backward(const Context& context, const RmsNormBackwardArgs& args,
                              Launch launch = {}) {
  detail::run(context, args, launch);
}

}  // namespace v0
}  // namespace treadle
