/* Causal attention from C99: plan a call, then run it. */
#include <stdio.h>
#include <treadle/treadle.h>

static treadle_tensor floats(float* data, const int64_t shape[4]) {
  treadle_tensor tensor = {.device = {TREADLE_CPU, 0}, .dtype = {TREADLE_FLOAT, 32, 1}, .ndim = 4};
  tensor.data = data;
  tensor.shape = shape;
  return tensor;
}

int main(void) {
  /* [batch, tokens, heads, head size]. Equal scores make each result the mean of what it sees. */
  const int64_t shape[] = {1, 3, 1, 2};
  float zeros[6] = {0}, values[6] = {1, 10, 3, 30, 8, 80}, results[6];
  const treadle_tensor qk = floats(zeros, shape), v = floats(values, shape);
  const treadle_tensor out = floats(results, shape);

  treadle_attention_args args;
  treadle_attention_args_init(&args, sizeof args);
  args.q = args.k = &qk;
  args.v = &v;
  args.out = &out;
  args.causal = 1;

  /* On a GPU, a treadle_launch would carry a stream and plan.workspace_bytes of its memory. */
  treadle_context* context = NULL;
  treadle_plan plan = {.struct_size = sizeof plan};
  treadle_status status = treadle_context_create(out.device, NULL, &context);
  if (status == TREADLE_OK) status = treadle_attention_plan(context, &args, &plan);
  if (status == TREADLE_OK) status = treadle_attention(context, &args, NULL);
  treadle_context_destroy(context);
  if (status != TREADLE_OK) {
    fprintf(stderr, "%s\n", treadle_last_error());
    return 1;
  }
  printf("%s:", plan.kernel);
  for (int i = 0; i < 6; ++i) printf(" %g", results[i]);
  printf("\n");
}
