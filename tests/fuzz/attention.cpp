// Recipes for attention, and for the operations around it: merging, rotary embedding and caches.
#include <algorithm>
#include <cmath>
#include <tuple>

#include "recipes.h"

namespace treadle::fuzz {
namespace {

constexpr int64_t max_head_dim = 512;
constexpr int64_t group = 32;  // of a quantized cache

int64_t head_dim(Call& call, int32_t format) {
  return format == TREADLE_CACHE_PLAIN ? call.limited(80, max_head_dim)
                                       : times(group, call.limited(4, max_head_dim / group));
}

// Often the last, from which a small fault goes just too far.
int64_t any_index(Call& call, int64_t count) {
  return call.one_in(2) ? call.between(0, count - 1) : count - 1;
}

int32_t any_format(Call& call) { return call.one_in(3) ? call.below(4) : TREADLE_CACHE_PLAIN; }

// Keys or values of shape `rows` followed by `channels`.
const treadle_tensor* cache(Call& call, Access access, const Shape& rows, int64_t channels,
                            treadle_dtype dtype, int32_t format, treadle_quantization& how) {
  how.format = call.option(format);
  how.rotated = call.option(format != TREADLE_CACHE_PLAIN && call.one_in(2) ? 1 : 0);
  if (format == TREADLE_CACHE_PLAIN) return call.tensor(access, joined(rows, {channels}), dtype);
  how.scales = format == TREADLE_CACHE_FP8 && call.one_in(2)
                   ? call.input(Shape(call.below(3), 1), float32)
                   : call.tensor(access, joined(rows, {channels / group}), float16);
  if (format == TREADLE_CACHE_INT4) return call.tensor(access, joined(rows, {channels / 2}), uint8);
  return call.tensor(access, joined(rows, {channels}),
                     format == TREADLE_CACHE_INT8 ? int8 : call.pick({float8, uint8}));
}

// ---- Attention ---------------------------------------------------------------------------------

// Where the sequences lie among the rows of q or of k.
struct Rows {
  int64_t count;
  Shape offsets;  // of a packed batch: the last one repeats

  int64_t offset(int64_t index) const { return offsets[std::min(index, std::ssize(offsets) - 1)]; }
  int64_t of(int64_t index) const {
    return offsets.empty() ? count : offset(index + 1) - offset(index);
  }

  const treadle_tensor* pack(Call& call, int64_t batch) {
    offsets.resize(std::min<int64_t>(batch, 16) + 1);
    for (int64_t& offset : offsets) offset = call.between(0, count);
    std::ranges::sort(offsets);
    if (!call.one_in(4)) offsets.front() = 0, offsets.back() = count;
    return call.indices({plus(batch, 1)}, [&](int64_t index) { return offset(index); });
  }

  const treadle_tensor* lengths(Call& call, int64_t batch) const {
    return call.indices({batch}, [&](int64_t at) { return of(at) - call.between(0, of(at)); });
  }
};

enum class Use : uint8_t { forward, weights, backward };

struct Attention {
  treadle_attention_args args = defaults(treadle_attention_args_init);
  treadle_dtype dtype{}, out_dtype{};
  Shape q, k, v, out, lse, scores, bias, sinks;
};

void choose_masks(Call& call, Attention& made) {
  treadle_attention_args& args = made.args;
  const auto side = [&] { return call.one_in(4) ? call.size(70) : int64_t{TREADLE_WINDOW_OPEN}; };
  args.causal = call.option(call.below(2));
  args.align = call.option(call.below(2));
  args.window_left = call.integer(side());
  args.window_right = call.integer(side());
  args.q_offset = call.integer(call.one_in(6) ? call.size(100) : 0);
  args.k_offset = call.integer(call.one_in(6) ? call.size(100) : 0);
  if (call.one_in(8)) args.mask = call.input(call.broadcast(made.scores), boolean);
  if (call.one_in(8)) {
    Shape blocks = made.scores;
    for (const int axis : {0, 1}) {
      const int64_t size = call.size(70, 1), rows = blocks[2 + axis];
      blocks[2 + axis] = rows / size + (rows % size != 0 ? 1 : 0);
      args.block_size[axis] = call.integer(size);
    }
    args.block_mask = call.input(call.broadcast(blocks), uint8);
  }
}

void choose_scoring(Call& call, Attention& made) {
  treadle_attention_args& args = made.args;
  const Shape heads(made.scores.begin(), made.scores.begin() + 2);
  args.scale = call.real(call.pick({args.scale, 1.0, -0.5, 0.0}));
  if (call.one_in(6)) args.sinks = call.input(made.sinks = call.broadcast(heads), call.any_float());
  if (!call.one_in(2)) return;
  args.softcap = call.real(call.one_in(3) ? 30 : 0);
  if (call.one_in(3)) args.alibi_slopes = call.input(call.broadcast(heads), call.any_float());
  if (call.one_in(3)) {
    args.bias = call.input(made.bias = call.broadcast(made.scores), call.any_float());
  }
  args.dropout = call.real(call.one_in(3) ? 0.25 : 0);
  args.seed = call.below(256);
  if (call.one_in(4))
    args.seed_tensor = call.indices(
        {1}, [](int64_t) { return 7; }, int64);
}

// All but `out` and `lse`.
Attention attention_inputs(Call& call, Use use) {
  Attention made;
  treadle_attention_args& args = made.args;
  const bool may_cache = use == Use::forward || call.goes_wrong();
  const bool is_packed = call.one_in(3), is_paged = may_cache && call.one_in(3);
  const int32_t k_format = may_cache ? any_format(call) : TREADLE_CACHE_PLAIN;
  const int32_t v_format = may_cache && call.one_in(3) ? any_format(call) : k_format;
  const bool is_plain = k_format == TREADLE_CACHE_PLAIN && v_format == TREADLE_CACHE_PLAIN;
  const int64_t batch = call.size(3), kv_heads = call.size(2);
  const int64_t heads = times(kv_heads, call.size(call.one_in(8) ? 20 : 3));
  const int64_t depth = head_dim(call, k_format);
  const int64_t width = v_format == k_format && !call.one_in(3) ? depth : head_dim(call, v_format);
  Rows queries{call.size(call.pick({4, 40, 40, 300}))};
  Rows keys{call.size(call.pick({40, 150, 150, 2000}))};

  Shape q_rows{batch, queries.count, heads}, k_rows{batch, keys.count, kv_heads};
  made.lse = {batch, heads, queries.count};
  if (is_packed) {
    args.cu_seqlens_q = queries.pack(call, batch);
    for (Shape* shape : {&q_rows, &made.lse}) shape->erase(shape->begin());
  }
  if (is_paged) {
    const int64_t pages = call.size(6, 1), page = call.size(70, 1), entries = keys.count / page + 1;
    k_rows = {pages, page, kv_heads};
    keys.count = times(entries, page);
    args.page_table =
        call.indices({batch, entries}, [&](int64_t) { return any_index(call, pages); });
  } else if (is_packed) {
    call.one_in(3) ? void(keys = queries) : void(args.cu_seqlens_k = keys.pack(call, batch));
    k_rows = {keys.count, kv_heads};
  }
  if (call.one_in(6)) args.q_lengths = queries.lengths(call, batch);
  if (is_paged || call.one_in(6)) args.kv_lengths = keys.lengths(call, batch);
  if (call.one_in(6)) args.kv_starts = keys.lengths(call, batch);

  made.out_dtype = made.dtype = is_plain ? call.any_float() : call.any_half();
  if (call.one_in(6)) args.out_dtype = made.out_dtype = call.any_float();
  made.q = joined(q_rows, {depth});
  made.k = joined(k_rows, {depth});
  made.v = joined(k_rows, {width});
  made.out = joined(q_rows, {width});
  made.scores = {batch, heads, queries.count, keys.count};
  args.q = call.input(made.q, made.dtype);
  args.k = cache(call, Access::read, k_rows, depth, made.dtype, k_format, args.k_quantization);
  if (use != Use::weights) {
    args.v = cache(call, Access::read, k_rows, width, made.dtype, v_format, args.v_quantization);
    args.num_splits = call.integer(call.one_in(4) ? call.between(1, TREADLE_MAX_SPLITS) : 0);
    args.batch_invariant = call.one_in(4) ? 1 : 0;
  }
  args.deterministic = call.below(2);
  args.reserved = call.option(0);
  choose_masks(call, made);
  choose_scoring(call, made);
  call.costs(joined(made.scores, {plus(plus(depth, width), 16)}));
  return made;
}

treadle_attention_args attention(Call& call) {
  Attention made = attention_inputs(call, Use::forward);
  made.args.out = call.output(made.out, made.out_dtype);
  made.args.lse = call.optional(Access::write, made.lse, float32);
  return made.args;
}

treadle_attention_args attention_probs(Call& call) {
  Attention made = attention_inputs(call, Use::weights);
  made.args.out = call.output(made.scores, made.out_dtype);
  return made.args;
}

treadle_attention_backward_args attention_backward(Call& call) {
  Attention made = attention_inputs(call, Use::backward);
  made.args.out = call.input(made.out, made.out_dtype);
  made.args.lse = call.input(made.lse, float32);
  auto args = defaults(treadle_attention_backward_args_init);
  args.forward = call.sealed(made.args);
  args.d_out = call.input(made.out, made.out_dtype);
  args.d_lse = call.optional(Access::read, made.lse, float32);
  args.dq = call.output(made.q, made.dtype);
  args.dk = call.output(made.k, made.dtype);
  args.dv = call.output(made.v, made.dtype);
  if (made.args.bias != nullptr || call.goes_wrong()) {
    args.d_bias = call.optional(Access::write, made.bias, float32);
  }
  if (made.args.sinks != nullptr || call.goes_wrong()) {
    args.d_sinks = call.optional(Access::write, made.sinks, float32);
  }
  return args;
}

// ---- Merging -----------------------------------------------------------------------------------

// [B, S] or [S]
Shape tokens(Call& call) {
  return call.one_in(2) ? Shape{call.size(20)} : Shape{call.size(3), call.size(9)};
}

struct Parts {
  treadle_merge_attention_args args = defaults(treadle_merge_attention_args_init);
  Shape out, lse;
  std::vector<treadle_dtype> dtypes, lse_dtypes;

  explicit Parts(Call& call) : out(tokens(call)), lse(out) {
    const int64_t heads = call.size(4);
    out = joined(out, {heads, call.size(70, 1)});
    lse.insert(lse.end() - 1, heads);
    args.count = call.limited(4, TREADLE_MAX_PARTS);
    dtypes.resize(std::min<int64_t>(args.count, TREADLE_MAX_PARTS + 1));
    for (treadle_dtype& dtype : dtypes) dtype = call.any_float();
    lse_dtypes.assign(dtypes.size(), float32);
    args.outs = call.tensors(Access::read, out, dtypes);
    args.lses = call.tensors(Access::read, lse, lse_dtypes);
  }
};

treadle_merge_attention_args merge_attention(Call& call) {
  Parts parts(call);
  parts.args.out = call.output(parts.out, call.any_float());
  parts.args.lse = call.optional(Access::write, parts.lse, float32);
  return parts.args;
}

treadle_merge_attention_backward_args merge_attention_backward(Call& call) {
  const Parts parts(call);
  auto args = defaults(treadle_merge_attention_backward_args_init);
  args.forward = call.sealed(parts.args);
  args.d_out = call.input(parts.out, call.any_float());
  args.d_lse = call.optional(Access::read, parts.lse, float32);
  args.d_outs = call.tensors(Access::write, parts.out, parts.dtypes);
  args.d_lses = call.tensors(Access::write, parts.lse, parts.lse_dtypes);
  return args;
}

// ---- Rotary embedding and caches ---------------------------------------------------------------

template <class Args>
void choose_angles(Call& call, const Shape& tokens, int64_t channels, Args& args) {
  const int64_t pairs = call.one_in(3) ? call.between(0, channels / 2) : channels / 2;
  const bool has_positions = call.one_in(2);
  const int64_t rows = has_positions ? call.size(30, 1) : plus(tokens.back(), call.below(3));
  const treadle_dtype dtype = call.any_float();
  args.cos = call.input({rows, pairs}, dtype);
  args.sin = call.input({rows, pairs}, dtype);
  if (has_positions) {
    args.positions =
        call.indices(call.broadcast(tokens), [&](int64_t) { return any_index(call, rows); });
  }
  args.interleaved = call.option(call.below(2));
}

treadle_rope_args rope(Call& call) {
  auto args = defaults(treadle_rope_args_init);
  const Shape shape = tokens(call), head{call.size(5), call.size(150)};
  std::tie(args.x, args.out) = call.in_and_out(joined(shape, head), call.any_float());
  choose_angles(call, shape, head.back(), args);
  args.reserved = call.option(0);
  return args;
}

treadle_rope_backward_args rope_backward(Call& call) {
  const treadle_rope_args forward = rope(call);
  auto args = defaults(treadle_rope_backward_args_init);
  args.forward = call.sealed(forward);
  args.d_out = forward.x;
  args.dx = forward.out;
  return args;
}

treadle_cache_append_args cache_append(Call& call) {
  auto args = defaults(treadle_cache_append_args_init);
  const int32_t k_format = call.below(4), v_format = call.one_in(3) ? call.below(4) : k_format;
  const bool is_plain = k_format == TREADLE_CACHE_PLAIN && v_format == TREADLE_CACHE_PLAIN;
  const treadle_dtype dtype = is_plain ? call.any_float() : call.any_half();
  const auto channels = [&](int32_t format) {
    return format == TREADLE_CACHE_PLAIN ? call.size(call.pick({80, 1200}))
                                         : times(group, call.size(call.pick({4, 40})));
  };
  const Shape shape = tokens(call), slots{call.size(4), call.size(9), call.size(3)};
  const int64_t heads = slots.back(), depth = channels(k_format), width = channels(v_format);
  const int64_t capacity = times(slots[0], slots[1]);
  args.k = call.input(joined(shape, {heads, depth}), dtype);
  args.v = call.input(joined(shape, {heads, width}), dtype);
  args.k_cache = cache(call, Access::write, slots, depth, dtype, k_format, args.k_quantization);
  args.v_cache = cache(call, Access::write, slots, width, dtype, v_format, args.v_quantization);
  const auto slot = [&](int64_t) { return capacity - 1 - call.between(0, capacity); };
  args.slots = call.indices(shape, slot, call.pick({int32, int64}));
  if (call.one_in(2)) {
    choose_angles(call, shape, depth, args);
    args.q = call.optional(Access::write, joined(shape, {call.size(5), depth}), dtype);
  }
  args.reserved = call.option(0);
  return args;
}

}  // namespace

std::vector<Recipe> attention_recipes() {
  return {TREADLE_RECIPE(attention, attention),
          TREADLE_RECIPE(attention_probs, attention_probs),
          TREADLE_RECIPE(attention_backward, attention_backward),
          TREADLE_RECIPE(merge_attention, merge_attention),
          TREADLE_RECIPE(merge_attention_backward, merge_attention_backward),
          TREADLE_RECIPE(rope, rope),
          TREADLE_RECIPE(rope_backward, rope_backward),
          TREADLE_RECIPE(cache_append, cache_append)};
}

}  // namespace treadle::fuzz
