/* Calls every function of release 0.1, on values that can be checked by hand. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <treadle/treadle.h>

#define LN2 0.693147f
#define COUNT(type, ...) ((int)(sizeof((type[]){__VA_ARGS__}) / sizeof(type)))
#define FLOATS(...) ((float[]){__VA_ARGS__})
#define INTS(...) ((int32_t[]){__VA_ARGS__})
#define TENSOR(code, bits, data, ...)             \
  (&(treadle_tensor){data,                        \
                     {TREADLE_CPU, 0},            \
                     COUNT(int64_t, __VA_ARGS__), \
                     {code, bits, 1},             \
                     (int64_t[]){__VA_ARGS__},    \
                     NULL,                        \
                     0})
#define F32(data, ...) TENSOR(TREADLE_FLOAT, 32, data, __VA_ARGS__)
#define I32(data, ...) TENSOR(TREADLE_INT, 32, data, __VA_ARGS__)
#define RESULT(...) F32((float[32]){-99}, __VA_ARGS__)

#define REQUIRE(condition) require(condition, __LINE__, #condition)
#define EXPECT(tensor, ...) \
  require(holds(tensor, FLOATS(__VA_ARGS__), COUNT(float, __VA_ARGS__)), __LINE__, #tensor)
#define NEW(type, name) type* name = new_struct(sizeof(type))
#define NEW_ARGS(operation, name)        \
  NEW(treadle_##operation##_args, name); \
  treadle_##operation##_args_init(name, sizeof *name)
#define RUN(operation, args)                                              \
  REQUIRE(treadle_##operation##_plan(context, args, plan) == TREADLE_OK); \
  REQUIRE(treadle_##operation(context, args, launch) == TREADLE_OK)

static treadle_context* context;
static treadle_plan* plan;
static treadle_launch* launch;

static void require(int holds, int line, const char* what) {
  if (holds) return;
  fprintf(stderr, "Treadle %s breaks a program written for 0.1.\n", treadle_version());
  fprintf(stderr, "%s:%d: wrong: %s\nLast error: %s\n", __FILE__, line, what, treadle_last_error());
  exit(1);
}

static int holds(const treadle_tensor* tensor, const float* expected, int count) {
  for (int i = 0; i < count; ++i) {
    const float error = ((const float*)tensor->data)[i] - expected[i];
    if (!(error > -1e-4f && error < 1e-4f)) return 0;
  }
  return 1;
}

/* Where a later release has more fields, these structs have poison. A library that reads it is led
 * astray, and one that writes it is found out at the end. */
enum { POISON = 0xA5, POISON_BYTES = 256, MAX_STRUCTS = 64 };
static unsigned char* structs[MAX_STRUCTS];
static size_t struct_sizes[MAX_STRUCTS];
static int struct_count;

static void* new_struct(size_t size) {
  unsigned char* bytes = calloc(1, size + POISON_BYTES);
  REQUIRE(bytes != NULL && struct_count < MAX_STRUCTS);
  memcpy(bytes, &size, sizeof size);
  memset(bytes + size, POISON, POISON_BYTES);
  struct_sizes[struct_count] = size;
  return structs[struct_count++] = bytes;
}

static void free_structs(void) {
  for (int n = 0; n < struct_count; ++n) {
    const unsigned char* beyond_a_struct = structs[n] + struct_sizes[n];
    for (int i = 0; i < POISON_BYTES; ++i) REQUIRE(beyond_a_struct[i] == POISON);
    free(structs[n]);
  }
}

static void create_context(void) {
  NEW(treadle_context_options, options);
  treadle_context_options_init(options, sizeof *options);
  options->threads = 1;
  REQUIRE(treadle_device_count(TREADLE_CPU) == 1);
  REQUIRE(treadle_context_create((treadle_device){TREADLE_CPU, 0}, options, &context) ==
          TREADLE_OK);

  NEW(treadle_device_info, info);
  REQUIRE(treadle_context_info(context, info) == TREADLE_OK);
  REQUIRE(info->name != NULL && info->features != NULL && info->processor_count == 1);
  plan = new_struct(sizeof *plan);
  launch = new_struct(sizeof *launch);
}

/* The first token sees only itself, and the second gives both the same weight. */
static void attention(void) {
  NEW_ARGS(attention, args);
  args->q = F32(FLOATS(0, 0), 1, 2, 1, 1);
  args->k = F32(FLOATS(0, 4), 1, 2, 1, 1);
  args->v = F32(FLOATS(1, 3), 1, 2, 1, 1);
  args->out = RESULT(1, 2, 1, 1);
  args->lse = RESULT(1, 1, 2);
  args->causal = 1;
  RUN(attention, args);
  EXPECT(args->out, 1, 2);
  EXPECT(args->lse, 0, LN2);

  NEW_ARGS(attention_probs, probs);
  probs->q = args->q;
  probs->k = args->k;
  probs->out = RESULT(1, 1, 2, 2);
  probs->window_right = 0;
  RUN(attention_probs, probs);
  EXPECT(probs->out, 1, 0, 0.5f, 0.5f);

  NEW_ARGS(attention_backward, backward);
  backward->forward = args;
  backward->d_out = F32(FLOATS(1, 1), 1, 2, 1, 1);
  backward->dq = RESULT(1, 2, 1, 1);
  backward->dk = RESULT(1, 2, 1, 1);
  backward->dv = RESULT(1, 2, 1, 1);
  RUN(attention_backward, backward);
  EXPECT(backward->dq, 0, 2);
  EXPECT(backward->dk, 0, 0);
  EXPECT(backward->dv, 1.5f, 0.5f);
}

static void paged_cache(void) {
  NEW_ARGS(cache_append, append);
  append->k = F32(FLOATS(5, 6), 2, 1, 1);
  append->v = F32(FLOATS(1, 3), 2, 1, 1);
  append->k_cache = RESULT(3, 1, 1, 1);
  append->v_cache = RESULT(3, 1, 1, 1);
  append->slots = I32(INTS(2, 1), 2);
  RUN(cache_append, append);
  EXPECT(append->k_cache, -99, 6, 5);

  NEW_ARGS(attention, args);
  args->q = F32(FLOATS(0), 1, 1, 1, 1);
  args->k = append->k_cache;
  args->v = append->v_cache;
  args->out = RESULT(1, 1, 1, 1);
  args->page_table = I32(INTS(2, 1), 1, 2);
  args->kv_lengths = I32(INTS(2), 1);
  args->batch_invariant = 1;
  RUN(attention, args);
  EXPECT(args->out, 2);
}

static void merge_attention(void) {
  NEW_ARGS(merge_attention, args);
  args->outs = (treadle_tensor[]){*F32(FLOATS(1), 1, 1, 1, 1), *F32(FLOATS(3), 1, 1, 1, 1)};
  args->lses = (treadle_tensor[]){*F32(FLOATS(0), 1, 1, 1), *F32(FLOATS(0), 1, 1, 1)};
  args->count = 2;
  args->out = RESULT(1, 1, 1, 1);
  args->lse = RESULT(1, 1, 1);
  RUN(merge_attention, args);
  EXPECT(args->out, 2);
  EXPECT(args->lse, LN2);

  NEW_ARGS(merge_attention_backward, backward);
  backward->forward = args;
  backward->d_out = F32(FLOATS(1), 1, 1, 1, 1);
  backward->d_outs = (treadle_tensor[]){*RESULT(1, 1, 1, 1), *RESULT(1, 1, 1, 1)};
  backward->d_lses = (treadle_tensor[]){*RESULT(1, 1, 1), *RESULT(1, 1, 1)};
  RUN(merge_attention_backward, backward);
  EXPECT(&backward->d_outs[1], 0.5f);
  EXPECT(&backward->d_lses[0], -0.5f);
}

/* A quarter turn, and back. */
static void rope(void) {
  NEW_ARGS(rope, args);
  args->x = F32(FLOATS(1, 2), 1, 1, 2);
  args->cos = F32(FLOATS(0), 1, 1);
  args->sin = F32(FLOATS(1), 1, 1);
  args->out = RESULT(1, 1, 2);
  RUN(rope, args);
  EXPECT(args->out, -2, 1);

  NEW_ARGS(rope_backward, backward);
  backward->forward = args;
  backward->d_out = args->out;
  backward->dx = RESULT(1, 1, 2);
  RUN(rope_backward, backward);
  EXPECT(backward->dx, 1, 2);
}

static void products(void) {
  NEW_ARGS(matmul, matmul);
  matmul->a = F32(FLOATS(1, 2), 1, 2);
  matmul->b = F32(FLOATS(3, 4), 2, 1);
  matmul->bias = F32(FLOATS(1), 1);
  matmul->out = RESULT(1, 1);
  matmul->alpha = 2;
  RUN(matmul, matmul);
  EXPECT(matmul->out, 23);

  NEW_ARGS(gated_linear, gated);
  gated->x = matmul->a;
  gated->w_gate = F32(FLOATS(3, 4), 1, 2);
  gated->w_up = F32(FLOATS(1, 1), 1, 2);
  gated->out = RESULT(1, 1);
  gated->activation = TREADLE_ACTIVATION_RELU;
  RUN(gated_linear, gated);
  EXPECT(gated->out, 33);
}

static void quantized_weights(void) {
  uint8_t block[34] = {0x00, 0x40, 3, 4}; /* a float16 scale of 2, then the codes */
  NEW(treadle_quantized_weight, weight);
  weight->format = TREADLE_WEIGHT_GGUF;
  weight->type = TREADLE_GGUF_Q8_0;
  weight->data = TENSOR(TREADLE_UINT, 8, block, 1, 34);

  NEW_ARGS(dequantize, dense);
  dense->weight = weight;
  dense->out = RESULT(1, 32);
  RUN(dequantize, dense);
  EXPECT(dense->out, 6, 8, 0);

  NEW_ARGS(linear, linear);
  linear->x = dense->out;
  linear->quantized_weight = weight;
  linear->out = RESULT(1, 1);
  RUN(linear, linear);
  EXPECT(linear->out, 100);
}

/* The root mean square is 5. */
static void rms_norm(void) {
  NEW_ARGS(rms_norm, args);
  args->x = F32(FLOATS(1, 7), 2);
  args->weight = F32(FLOATS(5, 10), 2);
  args->out = RESULT(2);
  RUN(rms_norm, args);
  EXPECT(args->out, 1, 14);

  NEW_ARGS(rms_norm_backward, backward);
  backward->forward = args;
  backward->d_out = F32(FLOATS(1, 0), 2);
  backward->dx = RESULT(2);
  backward->d_weight = RESULT(2);
  RUN(rms_norm_backward, backward);
  EXPECT(backward->dx, 0.98f, -0.14f);
  EXPECT(backward->d_weight, 0.2f, 0);
}

static void hadamard(void) {
  NEW_ARGS(hadamard, args);
  args->x = F32(FLOATS(1, 2, 3, 4), 4);
  args->out = RESULT(4);
  REQUIRE(treadle_kernel_name(context, "hadamard", 0, &args->kernel) == TREADLE_OK);
  RUN(hadamard, args);
  REQUIRE(strcmp(plan->kernel, args->kernel) == 0);
  EXPECT(args->out, 5, -1, -2, 0);
  args->block = 8;
  REQUIRE(treadle_hadamard(context, args, launch) == TREADLE_INVALID_VALUE);

  NEW_ARGS(hadamard_pair, pair);
  pair->x[0] = args->x;
  pair->x[1] = args->out;
  pair->out[0] = RESULT(4);
  pair->out[1] = RESULT(4);
  RUN(hadamard_pair, pair);
  EXPECT(pair->out[0], 5, -1, -2, 0);
  EXPECT(pair->out[1], 1, 2, 3, 4);

  int8_t codes[4] = {0};
  NEW_ARGS(hadamard_quantize, quantize);
  quantize->x = F32(FLOATS(127, 127, 127, 127), 4);
  quantize->values = TENSOR(TREADLE_INT, 8, codes, 4);
  quantize->scales = RESULT(1);
  RUN(hadamard_quantize, quantize);
  REQUIRE(codes[0] == 127 && codes[1] == 0);
  EXPECT(quantize->scales, 2);
}

static void glu(void) {
  NEW_ARGS(glu, args);
  args->x = F32(FLOATS(6, 0), 2);
  args->out = RESULT(1);
  RUN(glu, args);
  EXPECT(args->out, 3);

  NEW_ARGS(glu_backward, backward);
  backward->forward = args;
  backward->d_out = F32(FLOATS(1), 1);
  backward->dx = RESULT(2);
  RUN(glu_backward, backward);
  EXPECT(backward->dx, 0.5f, 1.5f);
}

static void gated(void) {
  NEW_ARGS(gated, args);
  args->gate = F32(FLOATS(2), 1);
  args->value = F32(FLOATS(3), 1);
  args->out = RESULT(1);
  args->activation = TREADLE_ACTIVATION_RELU;
  RUN(gated, args);
  EXPECT(args->out, 6);

  NEW_ARGS(gated_backward, backward);
  backward->forward = args;
  backward->d_out = F32(FLOATS(1), 1);
  backward->d_gate = RESULT(1);
  backward->d_value = RESULT(1);
  RUN(gated_backward, backward);
  EXPECT(backward->d_gate, 3);
  EXPECT(backward->d_value, 2);
}

int main(void) {
  create_context();
  attention();
  paged_cache();
  merge_attention();
  rope();
  products();
  quantized_weights();
  rms_norm();
  hadamard();
  glu();
  gated();
  REQUIRE(treadle_check(context, NULL) == TREADLE_OK);
  treadle_context_destroy(context);
  free_structs();
  return 0;
}
