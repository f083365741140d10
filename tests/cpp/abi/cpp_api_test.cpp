// treadle.hpp hands every argument on, and turns statuses into exceptions.
#include <gmock/gmock.h>

#include <cmath>
#include <set>
#include <utility>
#include <vector>

#include "treadle/treadle.hpp"

namespace treadle {
namespace {

using Floats = std::vector<float>;

Tensor view(const Floats& values, const Sizes& shape) { return {values.data(), float32, shape}; }
Tensor view(const Floats& values) { return view(values, {std::ssize(values)}); }

auto is_near(const Floats& values) {
  return ::testing::Pointwise(::testing::FloatNear(1e-5F), values);
}

auto throws(const char* words) {
  return ::testing::ThrowsMessage<Error>(::testing::HasSubstr(words));
}

TEST(CppApi, Attention) {
  const Context context;
  const Floats q{1, 1, 1};
  const Floats k{2, 2};
  const Floats v{1, 3};
  const std::array<int32_t, 2> q_offsets{0, 3};
  const std::array<int32_t, 2> k_offsets{0, 2};
  Floats out(3);
  Floats lse(3);
  AttentionArgs args{.q = view(q, {3, 1, 1}),
                     .k = view(k, {2, 1, 1}),
                     .v = view(v, {2, 1, 1}),
                     .out = view(out, {3, 1, 1}),
                     .lse = view(lse, {1, 3}),
                     .cu_seqlens_q = {q_offsets.data(), int32, {2}},
                     .cu_seqlens_k = {k_offsets.data(), int32, {2}},
                     .causal = true};
  attention(context, args);
  EXPECT_THAT(out, is_near({0, 1, 2}));
  EXPECT_NEAR(lse[1], 2, 1e-5);

  args.scale = 0;
  args.align = Align::top_left;
  attention(context, args);
  EXPECT_THAT(out, is_near({1, 2, 2}));
  EXPECT_THAT(lse, is_near({0, std::log(2.0F), std::log(2.0F)}));
}

// One query of 1 and four keys, to which each test adds an option.
struct CppAttentionOptions : ::testing::Test {
  Floats q{1};
  Floats k{0, 0, 0, 0};
  Floats v{1, 2, 4, 9};
  Floats out{0};
  AttentionArgs plain{.q = view(q, {1, 1, 1, 1}),
                      .k = view(k, {1, 4, 1, 1}),
                      .v = view(v, {1, 4, 1, 1}),
                      .out = view(out, {1, 1, 1, 1})};

  template <class Change>
  float with(const Change& change) {
    AttentionArgs args = plain;
    change(args);
    attention(Context(), args);
    return out[0];
  }
};

TEST_F(CppAttentionOptions, ChooseKeys) {
  const std::array<int32_t, 2> counts{0, 2};
  const std::array flags{true, false, true, false};
  EXPECT_FLOAT_EQ(with([](auto& args) { args.window_left = 1; }), 6.5F);
  EXPECT_FLOAT_EQ(with([](auto& args) { args.window_right = 1, args.k_offset = 3; }), 1.5F);
  EXPECT_FLOAT_EQ(with([](auto& args) { args.window_left = 1, args.q_offset = 1; }), 9);
  EXPECT_FLOAT_EQ(with([&](auto& args) { args.q_lengths = {counts.data(), int32, {1}}; }), 0);
  EXPECT_FLOAT_EQ(with([&](auto& args) { args.kv_lengths = {&counts[1], int32, {1}}; }), 1.5F);
  EXPECT_FLOAT_EQ(with([&](auto& args) { args.kv_starts = {&counts[1], int32, {1}}; }), 6.5F);
  EXPECT_FLOAT_EQ(with([&](auto& args) { args.mask = {flags.data(), boolean, {4}}; }), 2.5F);
  plain.block_size = {1, 2};
  EXPECT_FLOAT_EQ(with([&](auto& args) { args.block_mask = {flags.data(), boolean, {2}}; }), 1.5F);
}

TEST_F(CppAttentionOptions, ChangeScores) {
  const Floats bias{0, 200, 0, 0};
  const Floats zero{0};
  const Floats steep{200};
  EXPECT_FLOAT_EQ(with([&](auto& args) { args.bias = view(bias); }), 2);
  EXPECT_FLOAT_EQ(with([&](auto& args) { args.sinks = view(zero); }), 3.2F);
  EXPECT_FLOAT_EQ(with([&](auto& args) { args.alibi_slopes = view(steep); }), 9);
  k[0] = 200;
  EXPECT_FLOAT_EQ(with([](auto& args) { args.softcap = std::log(4.0); }), 19.0F / 7);
}

TEST_F(CppAttentionOptions, DropWeights) {
  plain.dropout = 0.5;
  std::set<float> results;
  for (int64_t seed = 0; seed < 8; ++seed) {
    const float result = with([&](auto& args) { args.seed = seed; });
    EXPECT_EQ(with([&](auto& args) { args.seed_tensor = {&seed, int64, {1}}; }), result);
    results.insert(result);
  }
  EXPECT_GT(results.size(), 1U);
}

TEST_F(CppAttentionOptions, NarrowTheResult) {
  uint16_t bits = 0;
  plain.out = {&bits, float16, {1, 1, 1, 1}};
  plain.out_dtype = float16;
  attention(Context(), plain);
  EXPECT_EQ(bits, 0x4400);  // 4
}

TEST_F(CppAttentionOptions, Pages) {
  const std::array<int32_t, 2> table{3, 1};
  const int32_t length = 2;
  plain.k = view(k, {4, 1, 1, 1});
  plain.v = view(v, {4, 1, 1, 1});
  plain.page_table = {table.data(), int32, {1, 2}};
  plain.kv_lengths = {&length, int32, {1}};
  EXPECT_FLOAT_EQ(with([](auto& args) { args.batch_invariant = args.deterministic = true; }), 5.5F);
  EXPECT_THAT([&] { with([](auto& args) { args.num_splits = 129; }); }, throws("num_splits"));
}

TEST(CppApi, QuantizedAttention) {
  const Context context;
  const std::vector<uint16_t> q(32);
  const std::vector<uint8_t> ones(32, 0x38);  // in e4m3
  const std::vector<uint8_t> nibbles(16, 0x88);
  const uint16_t half_scale = 0;
  const float scale = 3;
  const Sizes shape{1, 1, 1, 32};
  Floats out(32);
  AttentionArgs args{
      .q = {q.data(), float16, shape},
      .k = {nibbles.data(), uint8, {1, 1, 1, 16}},
      .v = {ones.data(), float8_e4m3fn, shape},
      .out = view(out, shape),
      .out_dtype = float32,
      .k_quantization = {{&half_scale, float16, {1, 1, 1, 1}}, CacheFormat::int4},
      .v_quantization = {{&scale, float32, {1}}, CacheFormat::fp8, /*rotated=*/true}};
  attention(context, args);
  Floats expected(32);
  expected[0] = 3 * std::sqrt(32.0F);
  EXPECT_THAT(out, is_near(expected));

  const auto run = [&] { attention(context, args); };
  args.v_quantization.scales = {};
  EXPECT_THAT(run, throws("v.scales is required"));
  args.k_quantization.format = CacheFormat::plain;
  EXPECT_THAT(run, throws("k has scales or is rotated, but its format is TREADLE_CACHE_PLAIN"));
}

TEST(CppApi, MatmulAndLinear) {
  const Context context;
  const Floats row{1, 10};
  const Floats matrix{1, 2, 3, 4};
  const Floats bias{100, 200};
  Floats out(2);
  const Tensor x = view(row, {1, 2});
  const Tensor square = view(matrix, {2, 2});
  matmul(context, {.a = x, .b = square, .bias = view(bias), .out = view(out, {1, 2})});
  EXPECT_EQ(out, (Floats{131, 242}));
  linear(context, {.x = x, .weight = square, .bias = view(bias), .out = view(out, {1, 2})});
  EXPECT_EQ(out, (Floats{121, 243}));
  matmul(context, {.a = x, .b = square.with_strides({1, 2}), .out = view(out, {1, 2})});
  EXPECT_EQ(out, (Floats{21, 43}));
}

TEST(CppApi, MatmulsEpilogue) {
  const Floats row{1, 10};
  const Floats matrix{1, -2, 3, -4};
  Floats out{1000, 2000};
  matmul(Context(), {.a = view(row, {1, 2}),
                     .b = view(matrix, {2, 2}),
                     .out = view(out, {1, 2}),
                     .alpha = 2,
                     .beta = 0.5,
                     .activation = Activation::relu});
  EXPECT_EQ(out, (Floats{562, 1000}));
}

TEST(CppApi, NarrowPrecision) {
  const Context context;
  constexpr uint16_t one = 0x3f80;  // in bfloat16, which rounds 257 to 256
  const Floats wide{257};
  Floats result(1);
  const Tensor x = view(wide, {1, 1});
  const Tensor weight(&one, bfloat16, {1, 1});
  const Tensor out = view(result, {1, 1});
  for (const Precision precision : {Precision::exact, Precision::narrow}) {
    const float used = precision == Precision::exact ? 257 : 256;
    matmul(context, {.a = x, .b = weight, .out = out, .precision = precision});
    EXPECT_EQ(result[0], used);
    linear(context, {.x = x, .weight = weight, .out = out, .precision = precision});
    EXPECT_EQ(result[0], used);
    gated_linear(context, {x, weight, weight, out, Activation::relu, precision});
    EXPECT_EQ(result[0], used * used);
  }
}

TEST(CppApi, GatedLinear) {
  const Floats x{2};
  const Floats w_gate{2, 3};
  const Floats w_up{0.5, -9};
  Floats out(2);
  // With alpha = 0 and limit = 5, swiglu_oai is min(gate, 5) / 2 * (clamp(value) + 1).
  gated_linear(Context(), {.x = view(x),
                           .w_gate = view(w_gate, {2, 1}),
                           .w_up = view(w_up, {2, 1}),
                           .out = view(out),
                           .activation = Activation::swiglu_oai,
                           .alpha = 0,
                           .limit = 5});
  EXPECT_THAT(out, is_near({4, -10}));
}

TEST(CppApi, GgufWeights) {
  const Context context;
  std::array<uint8_t, 34> eights{0x00, 0x38, 6};  // a scale of 0.5, then 6 and zeros
  std::array<uint8_t, 18> fours{0x00, 0x40};      // a scale of 2, and every code -8
  const GgufWeight gate{{eights.data(), uint8, {1, 34}}, GgufType::q8_0};
  const GgufWeight up{{fours.data(), uint8, {1, 18}}, GgufType::q4_0};
  const Floats x(32, 1);
  Floats out(1);
  linear(context, {.x = view(x), .weight = gate, .out = view(out)});
  EXPECT_EQ(out[0], 3);
  GatedLinearArgs args{
      .x = view(x), .w_gate = gate, .w_up = up, .out = view(out), .activation = Activation::relu};
  gated_linear(context, args);
  EXPECT_EQ(out[0], 3 * 32 * -16);
  args.w_up = view(x, {1, 32});
  EXPECT_THAT([&] { gated_linear(context, args); }, throws("must both be given"));
}

TEST(CppApi, Exl3Weights) {
  const std::vector<int16_t> trellis(size_t{8} * 8 * 16, -1);
  const std::vector<uint16_t> ones(128, 0x3c00);
  const std::vector<uint16_t> twos(128, 0x4000);
  // Every state is 0xffff, whose product with this multiplier has bytes that add up to 510.
  const Exl3Weight weight{.trellis = {trellis.data(), int16, {8, 8, 16}},
                          .suh = {ones.data(), float16, {128}},
                          .svh = {twos.data(), float16, {128}},
                          .codebook = Codebook::mul1,
                          .multiplier = 1,
                          .out_features = 1,
                          .in_features = 2};
  constexpr float value = -238.0F / 131072;
  Floats z(size_t{128} * 128);
  dequantize(Context(), {.weight = weight, .out = view(z, {128, 128}), .rotated = true});
  EXPECT_THAT(z, ::testing::Each(value));
  Floats dense(2);
  dequantize(Context(), {.weight = weight, .out = view(dense, {1, 2})});
  EXPECT_THAT(dense, is_near({2 * 128 * value, 0}));
}

TEST(CppApi, RmsNorm) {
  const Floats weight{9, 19};
  Floats x{3, -3};
  Floats residual{-2, 0};
  rms_norm(Context(), {.x = view(x),
                       .weight = view(weight),
                       .residual = view(residual),
                       .out = view(x),
                       .eps = 11,
                       .weight_offset = 1});
  EXPECT_EQ(residual, (Floats{1, -3}));
  EXPECT_THAT(x, is_near({2.5, -15}));
}

TEST(CppApi, RmsNormBackwardReadsTheResidualInPlaceOfX) {
  const Floats sum{1, -3};
  const Floats weight{3, 3};
  const Floats d_out{4, 0};
  const Floats d_residual{10, 20};
  Floats dx(2);
  Floats d_weight(2);
  rms_norm_backward(
      Context(),
      {.forward = {.weight = view(weight), .residual = view(sum), .eps = 11, .weight_offset = 1},
       .d_out = view(d_out),
       .d_residual = view(d_residual),
       .dx = view(dx),
       .d_weight = view(d_weight)});
  EXPECT_THAT(dx, is_near({13.875, 20.375}));
  EXPECT_THAT(d_weight, is_near({1, 0}));
}

TEST(CppApi, GatesBackward) {
  const Context context;
  const Floats x{2, 3};
  const Floats d_out{10, 100};
  Floats first(2);
  Floats second(2);
  gated_backward(
      context, {.forward = {.gate = view(x), .value = view(d_out), .activation = Activation::relu},
                .d_out = view(d_out),
                .d_gate = view(first),
                .d_value = view(second)});
  EXPECT_EQ(first, (Floats{100, 10000}));
  EXPECT_EQ(second, (Floats{20, 300}));
  glu_backward(context, {.forward = {.x = view(x), .activation = Activation::relu},
                         .d_out = Tensor(d_out.data(), float32, {1}),
                         .dx = view(first)});
  EXPECT_EQ(first, (Floats{30, 20}));
}

TEST(CppApi, RopeAndMergeBackward) {
  const Context context;
  const Floats d_out{1, 2};
  const Floats zero_one{0, 1};
  Floats dx(2);
  const Tensor arriving(d_out.data(), float32, {1, 1, 2});
  const Tensor result(dx.data(), float32, {1, 1, 2});
  const Tensor zero(zero_one.data(), float32, {1, 1});
  const Tensor one(&zero_one[1], float32, {1, 1});
  rope_backward(context, {.forward = {.cos = zero, .sin = one}, .d_out = arriving, .dx = result});
  EXPECT_EQ(dx, (Floats{2, -1}));

  float d_lse = 0;
  MergeAttentionBackwardArgs merge{.forward = {.outs = {arriving}, .lses = {zero}},
                                   .d_out = arriving,
                                   .d_lse = one,
                                   .d_outs = {result}};
  EXPECT_THROW(merge_attention_backward(context, merge), Error);
  merge.d_lses = {Tensor(&d_lse, float32, {1, 1})};
  merge_attention_backward(context, merge);
  EXPECT_EQ(dx, d_out);
  EXPECT_EQ(d_lse, 1);
}

TEST(CppApi, AttentionProbs) {
  const Context context;
  const Floats zeros(2);
  Floats out(4);
  const Tensor tokens = view(zeros, {1, 2, 1, 1});
  AttentionArgs args{.q = tokens, .k = tokens, .out = view(out, {1, 1, 2, 2}), .causal = true};
  attention_probs(context, args);
  EXPECT_THAT(out, is_near({1, 0, 0.5, 0.5}));
  EXPECT_STREQ(plan(context, AttentionProbsArgs{args}).kernel,
               context.kernels("attention_probs")[0]);
  args.v = tokens;
  EXPECT_THROW(attention_probs(context, args), Error);
}

TEST(CppApi, AttentionBackward) {
  const Context context;
  const Floats zeros(2);
  const Floats ones{1, 1};
  const Floats values{1, 3};
  Floats out(2);
  Floats lse(2);
  Floats dq(2);
  Floats dk(2);
  Floats dv(2);
  Floats d_bias(2);
  const Sizes shape{1, 2, 1, 1};
  AttentionBackwardArgs args{.forward = {.q = view(ones, shape),
                                         .k = view(zeros, shape),
                                         .v = view(values, shape),
                                         .out = view(out, shape),
                                         .lse = view(lse, {1, 1, 2}),
                                         .causal = true,
                                         .bias = view(zeros)},
                             .d_out = view(ones, shape),
                             .dq = view(dq, shape),
                             .dk = view(dk, shape),
                             .dv = view(dv, shape),
                             .d_bias = view(d_bias)};
  attention(context, args.forward);
  attention_backward(context, args);
  EXPECT_THAT(dq, is_near({0, 0}));
  EXPECT_THAT(dk, is_near({-0.5, 0.5}));
  EXPECT_THAT(dv, is_near({1.5, 0.5}));
  EXPECT_THAT(d_bias, is_near({-0.5, 0.5}));
  EXPECT_STREQ(plan(context, args).kernel, context.kernels("attention_backward")[0]);

  args.d_sinks = view(d_bias);
  EXPECT_THROW(attention_backward(context, args), Error);
  args.d_sinks = args.forward.lse = {};
  EXPECT_THROW(attention_backward(context, args), Error);
}

TEST(CppApi, MergeAttention) {
  const Context context;
  const Floats low{1};
  const Floats high{5};
  const Floats of_one{0};
  const Floats of_three{std::log(3.0F)};
  Floats out(1);
  Floats lse(1);
  merge_attention(context, {.outs = {view(low, {1, 1, 1}), view(high, {1, 1, 1})},
                            .lses = {view(of_one, {1, 1}), view(of_three, {1, 1})},
                            .out = view(out, {1, 1, 1}),
                            .lse = view(lse, {1, 1})});
  EXPECT_THAT(out, is_near({4}));
  EXPECT_THAT(lse, is_near({std::log(4.0F)}));
  EXPECT_THROW(merge_attention(context, {.outs = {view(low, {1, 1, 1})}}), Error);
}

TEST(CppApi, Rope) {
  const Context context;
  const Floats cos{1, 1, 0, 0};
  const Floats sin{0, 0, 1, 1};
  const int32_t position = 1;
  Floats x{1, 2, 3, 4};
  rope(context, {.x = view(x, {1, 1, 4}),
                 .cos = view(cos, {2, 2}),
                 .sin = view(sin, {2, 2}),
                 .positions = Tensor(&position, int32, {1}),
                 .out = view(x, {1, 1, 4}),
                 .interleaved = true});
  EXPECT_THAT(x, is_near({-2, 1, -4, 3}));
}

TEST(CppApi, CacheAppend) {
  const Context context;
  constexpr uint16_t one = 0x3c00;  // in float16
  const std::vector<uint16_t> ones(32, one);
  const int64_t slot = 1;
  std::vector<uint8_t> keys(32);
  std::vector<uint16_t> scales(2), values(64);
  cache_append(context, {.k = Tensor(ones.data(), float16, {1, 1, 32}),
                         .v = Tensor(ones.data(), float16, {1, 1, 32}),
                         .k_cache = Tensor(keys.data(), uint8, {1, 2, 1, 16}),
                         .v_cache = Tensor(values.data(), float16, {1, 2, 1, 32}),
                         .slots = Tensor(&slot, int64, {1}),
                         .k_quantization = {.scales = Tensor(scales.data(), float16, {1, 2, 1, 1}),
                                            .format = CacheFormat::int4,
                                            .rotated = true}});
  EXPECT_EQ(scales, (std::vector<uint16_t>{0, 0xb9a9}));  // sqrt(32) / -8
  EXPECT_EQ(keys[16], 0x80);                              // the codes -8 and 0
  EXPECT_EQ(keys[31], 0x88);
  EXPECT_EQ(values[31], 0);
  EXPECT_EQ(values[32], one);
}

TEST(CppApi, Hadamard) {
  const Context context;
  const Floats x{1, 2, 3, 4};
  const Floats signs{1, -1, 1, 1};
  const Floats gains{1, 1, 1, 10};
  const double unnormalised = std::sqrt(2.0);
  Floats first(4);
  Floats second(4);
  hadamard(context, {view(x), view(signs), view(gains), view(first), 2, unnormalised});
  EXPECT_THAT(first, is_near({-1, 3, 7, -10}));
  hadamard_pair(context, {.x = {view(x), view(gains)},
                          .pre = {view(signs), {}},
                          .post = {Tensor(), view(signs)},
                          .out = {view(first), view(second)},
                          .block = 2,
                          .scale = unnormalised});
  EXPECT_THAT(first, is_near({-1, 3, 7, -1}));
  EXPECT_THAT(second, is_near({2, 0, 11, -9}));
}

TEST(CppApi, HadamardWithABase) {
  const Context context;
  const Floats x{1, 2};
  const Floats base{1, 1, -1, 1};
  Floats first(2);
  Floats second(2);
  hadamard(context,
           {.x = view(x), .out = view(first), .scale = std::sqrt(2.0), .base = view(base, {2, 2})});
  EXPECT_THAT(first, is_near({3, 1}));
  hadamard_pair(context, {.x = {view(x), view(first)},
                          .out = {view(second), view(first)},
                          .scale = std::sqrt(2.0),
                          .base = view(base, {2, 2}),
                          .transpose = true});
  EXPECT_THAT(second, is_near({-1, 3}));
  EXPECT_THAT(first, is_near({2, 4}));
}

TEST(CppApi, HadamardQuantize) {
  const Floats x{127, 127, 127, 127, 254, 0, 0, 0};
  const Floats signs{1, -1, 1, -1, -1, 1, 1, 1};
  std::vector<int8_t> values(8);
  Floats scales(2);
  hadamard_quantize(Context(),
                    {view(x), view(signs), Tensor(values.data(), int8, {8}), view(scales), 4});
  EXPECT_EQ(values, (std::vector<int8_t>{0, 127, 0, 0, -127, -127, -127, -127}));
  EXPECT_THAT(scales, is_near({2, 1}));
}

TEST(CppApi, Gates) {
  const Context context;
  const Floats x{4, 6, 0, 0};
  Floats out(2);
  glu(context, {.x = view(x), .out = view(out)});
  EXPECT_THAT(out, is_near({2, 3}));

  // With alpha = 0 and limit = 5, swiglu_oai is min(gate, 5) / 2 * (clamp(value) + 1).
  const Activation oai = Activation::swiglu_oai;
  glu(context, {view(x, {2, 2}), view(out, {1, 2}), 0, oai, Gate::first, 0, 5});
  EXPECT_THAT(out, is_near({2, 2.5}));
  const Floats value{1, -9};
  gated(context, {view(x, {2}), view(value), view(out), oai, 0, 5});
  EXPECT_THAT(out, is_near({4, -10}));
}

TEST(CppApi, PlansAndForcesKernels) {
  const Context context;
  const Tensor shape(nullptr, float16, {8, 64});
  const std::vector kernels = context.kernels("hadamard");
  ASSERT_FALSE(kernels.empty());
  HadamardArgs args{.x = shape, .out = shape, .kernel = kernels.back()};
  EXPECT_STREQ(plan(context, args).kernel, kernels.back());
  args.kernel = "nonesuch";
  Floats x(4);
  args.x = args.out = view(x);
  EXPECT_THAT([&] { hadamard(context, args); }, throws("no kernel named 'nonesuch'"));
}

TEST(CppApi, ThrowsTheStatusAndTheMessage) {
  Floats x(4);
  try {
    glu(Context(), {.x = view(x), .out = view(x), .dim = 3});
    ADD_FAILURE() << "nothing was thrown";
  } catch (const Error& error) {
    EXPECT_EQ(error.status(), TREADLE_INVALID_AXIS);
    EXPECT_THAT(error.what(), ::testing::StartsWith("glu: "));
  }
  EXPECT_THAT([] { Context(cpu, -1); }, throws("threads is -1"));
  EXPECT_THAT([] { Sizes({1, 1, 1, 1, 1, 1, 1, 1, 1}); }, throws("has 9 axes"));
  EXPECT_THAT([&] { view(x).with_strides({1, 1}); }, throws("1 axes, but 2 strides"));
}

TEST(CppApi, MovesAContext) {
  Context first;
  const treadle_context* handle = first.get();
  const Context second = std::move(first);
  EXPECT_EQ(second.get(), handle);
  EXPECT_GE(second.info().processor_count, 1);
  EXPECT_NO_THROW(second.check());
}

}  // namespace
}  // namespace treadle
