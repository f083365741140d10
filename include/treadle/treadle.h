/* Treadle: attention, matmul, Hadamard rotation and gated activations, on the CPU and on CUDA GPUs.
 *
 * Every operation has three functions:
 *
 *   treadle_X_args_init(&args, sizeof args)   sets the defaults; always call it first
 *   treadle_X_plan(context, &args, &plan)     names the kernel and its workspace; touches no data
 *   treadle_X(context, &args, &launch)        runs it
 *
 * All functions are thread-safe. A call that is refused has written nothing. A GPU call only
 * enqueues work on the launch's stream: it never allocates or synchronises, so it can be captured
 * in a CUDA graph.
 *
 * Structs that open with `struct_size` grow only at their end. Fields that an older caller lacks
 * take their defaults, and fields that this library does not know must be zero.
 */
#ifndef TREADLE_TREADLE_H_
#define TREADLE_TREADLE_H_

#include <stddef.h>
#include <stdint.h>

#define TREADLE_VERSION_MAJOR 0
#define TREADLE_VERSION_MINOR 1
#define TREADLE_VERSION_PATCH 0

#if defined(_WIN32) && defined(TREADLE_BUILDING)
#define TREADLE_API __declspec(dllexport)
#elif defined(_WIN32)
#define TREADLE_API __declspec(dllimport)
#else
#define TREADLE_API __attribute__((visibility("default")))
#endif

#ifdef __cplusplus
extern "C" {
#endif

/* NOLINTBEGIN(modernize-*): this header is C99. */

/* ---- Status --------------------------------------------------------------------------------- */

typedef enum treadle_status {
  TREADLE_OK = 0,
  TREADLE_INVALID_VALUE = 1,       /* a shape, stride, device or option is wrong */
  TREADLE_INVALID_DTYPE = 2,       /* a tensor has the wrong element type */
  TREADLE_INVALID_AXIS = 3,        /* an axis is out of range */
  TREADLE_UNSUPPORTED = 4,         /* a valid request that this build does not serve */
  TREADLE_WORKSPACE_TOO_SMALL = 5, /* see treadle_plan */
  TREADLE_OUT_OF_MEMORY = 6,
  TREADLE_DEVICE_ERROR = 7, /* the device is missing, or its runtime failed */
  TREADLE_INTERNAL_ERROR = 8
} treadle_status;

/* Why this thread's latest failed call failed. Valid until its next failure. */
TREADLE_API const char* treadle_last_error(void);

/* The library's version, as "major.minor.patch". */
TREADLE_API const char* treadle_version(void);

/* ---- Tensors -------------------------------------------------------------------------------- */

#define TREADLE_MAX_RANK 8

enum { TREADLE_CPU = 1, TREADLE_CUDA = 2 };

typedef struct treadle_device {
  int32_t type; /* TREADLE_CPU or TREADLE_CUDA */
  int32_t index;
} treadle_device;

enum {
  TREADLE_INT = 0,
  TREADLE_UINT = 1,
  TREADLE_FLOAT = 2,
  TREADLE_BFLOAT = 4,
  TREADLE_BOOL = 6,
  TREADLE_FLOAT8_E4M3FN = 10
};

/* float16 is {TREADLE_FLOAT, 16, 1}, bfloat16 {TREADLE_BFLOAT, 16, 1}, and so on. */
typedef struct treadle_dtype {
  uint8_t code;
  uint8_t bits;
  uint16_t lanes;
} treadle_dtype;

/* A borrowed view, with the layout and the constants of DLPack's DLTensor. */
typedef struct treadle_tensor {
  void* data;
  treadle_device device;
  int32_t ndim;
  treadle_dtype dtype;
  const int64_t* shape;
  const int64_t* strides; /* in elements, of any sign; null means dense, last axis fastest */
  uint64_t byte_offset;
} treadle_tensor;

/* ---- Devices and contexts ------------------------------------------------------------------- */

/* How many devices of a type this build can use. Zero CUDA devices without a driver. */
TREADLE_API int32_t treadle_device_count(int32_t type);

typedef struct treadle_context treadle_context;

typedef struct treadle_context_options {
  size_t struct_size;
  int64_t threads; /* CPU threads; 0 (the default) follows the host program's OpenMP setting */
} treadle_context_options;

TREADLE_API void treadle_context_options_init(treadle_context_options* options, size_t struct_size);

/* Does all loading and allocation for one device. `options` may be null. */
TREADLE_API treadle_status treadle_context_create(treadle_device device,
                                                  const treadle_context_options* options,
                                                  treadle_context** context);

/* Work launched through the context must have finished. Null is ignored. */
TREADLE_API void treadle_context_destroy(treadle_context* context);

typedef struct treadle_device_info {
  size_t struct_size;      /* set by the caller */
  const char* name;        /* lives as long as the context */
  const char* features;    /* separated by spaces, such as "avx2 avx512" or "sm_90 cublaslt" */
  int64_t processor_count; /* CPU threads, or GPU multiprocessors */
} treadle_device_info;

TREADLE_API treadle_status treadle_context_info(treadle_context* context,
                                                treadle_device_info* info);

/* Indices in GPU memory cannot be checked when a call is made. A bad one never causes an access out
 * of bounds: it leaves its rows unspecified and raises a flag. This waits for `stream`, then
 * reports the flag as TREADLE_INVALID_VALUE and clears it. */
TREADLE_API treadle_status treadle_check(treadle_context* context, void* stream);

/* ---- Planning and launching ----------------------------------------------------------------- */

/* Sets `name` to kernel number `index` of an operation ("attention", "linear", ...), best first,
 * or to null past the last. Counts the kernels that the context's device can run, or with a null
 * context all those of this build. */
TREADLE_API treadle_status treadle_kernel_name(treadle_context* context, const char* operation,
                                               size_t index, const char** name);

typedef struct treadle_verdict {
  const char* kernel;
  const char* refusal; /* why it cannot serve the call; null if it can */
} treadle_verdict;

/* Zero it and set `struct_size`. Tensors may have null data when planning, which counts as aligned.
 * Strings live as long as the library. */
typedef struct treadle_plan {
  size_t struct_size;
  const char* kernel;        /* out: the kernel that the call would run */
  size_t workspace_bytes;    /* out: what that kernel needs */
  size_t workspace_bound;    /* out: enough for every call with no larger sizes, on any kernel */
  treadle_verdict* verdicts; /* in: null, or room for `verdict_capacity` entries, best first */
  size_t verdict_capacity;
  size_t verdict_count; /* out: how many kernels there are, also after TREADLE_UNSUPPORTED */
} treadle_plan;

/* Zero it and set `struct_size`. A null launch means the default stream and no workspace. */
typedef struct treadle_launch {
  size_t struct_size;
  void* stream;    /* a cudaStream_t; ignored on the CPU */
  void* workspace; /* on the device, aligned to 256 bytes, any contents, one for each stream */
  size_t workspace_bytes;
} treadle_launch;

/* ---- Quantized caches ----------------------------------------------------------------------- */

enum {
  TREADLE_CACHE_PLAIN = 0, /* not quantized */
  TREADLE_CACHE_INT8 = 1,  /* int8 [..., D] */
  TREADLE_CACHE_INT4 = 2,  /* uint8 [..., D / 2]: the nibble less 8, with even channels low */
  TREADLE_CACHE_FP8 = 3    /* float8 e4m3fn, or its bits as uint8, [..., D] */
};

/* How a tensor of keys or values is stored; all zero for a plain one. A channel is its code times
 * the scale of its group of 32, and D is a multiple of 32. docs/decoding.md has the layout. */
typedef struct treadle_quantization {
  const treadle_tensor* scales; /* float16 [..., D / 32]; for FP8 also one float32 for all */
  int32_t format;
  int32_t rotated; /* nonzero: each group holds its orthonormal Hadamard transform */
} treadle_quantization;

/* ---- Attention ------------------------------------------------------------------------------ */

enum { TREADLE_ALIGN_BOTTOM_RIGHT = 0, TREADLE_ALIGN_TOP_LEFT = 1 };
enum { TREADLE_WINDOW_OPEN = -1 };

#define TREADLE_MAX_SPLITS 128

/* out = softmax(scale * q . k) v. Head h reads KV head h / (H / Hk). A row that sees no key gives
 * out = 0 and lse = -inf. With `cu_seqlens_q` the batch is packed: the tensors lose their first
 * axis, and sequence b is rows cu_seqlens[b] up to cu_seqlens[b + 1].
 *
 * Everything after `out` is optional, and may be combined freely. Tensors marked ~ broadcast from
 * the right, as in NumPy. docs/attention.md defines each option. */
typedef struct treadle_attention_args {
  size_t struct_size;
  const char* kernel;                 /* null, or the name of the kernel to run */
  const treadle_tensor* q;            /* [B, Sq, H, D] */
  const treadle_tensor* k;            /* [B, Sk, Hk, D] */
  const treadle_tensor* v;            /* [B, Sk, Hk, Dv] */
  const treadle_tensor* out;          /* [B, Sq, H, Dv] */
  const treadle_tensor* lse;          /* optional: float32 [B, H, Sq], the log of each row's sum */
  const treadle_tensor* cu_seqlens_q; /* optional: int32 [B + 1] */
  const treadle_tensor* cu_seqlens_k; /* optional: defaults to cu_seqlens_q */
  double scale;                       /* NaN (the default) means D^-0.5 */
  int32_t causal;                     /* nonzero: query i sees keys up to its diagonal */
  int32_t align; /* the diagonal is key i + Sk - Sq (bottom right, the default) or i (top left) */

  /* Diagonal c sees keys c - window_left to c + window_right. Default: TREADLE_WINDOW_OPEN. */
  int64_t window_left;
  int64_t window_right;
  int64_t q_offset; /* added to i in the diagonal and in dropout, for a shard of a sequence */
  int64_t k_offset; /* added to j likewise */
  const treadle_tensor* q_lengths;  /* int32 [B]: each sequence's Sq; later rows give 0 */
  const treadle_tensor* kv_lengths; /* int32 [B]: each sequence's Sk */
  const treadle_tensor* kv_starts;  /* int32 [B]: keys before it are hidden */

  double softcap; /* s = softcap * tanh(s / softcap); 0 (the default) for none */
  const treadle_tensor* alibi_slopes; /* float ~[B, H]: s -= slope * |c - j| */
  const treadle_tensor* bias;         /* float ~[B, H, Sq, Sk]: added to s; -inf hides */
  const treadle_tensor* mask;         /* bool or uint8 ~[B, H, Sq, Sk]: false hides */
  const treadle_tensor* block_mask;   /* as `mask`, with one element for each block */
  int64_t block_size[2];              /* a block's queries and keys; default 128 and 128 */
  const treadle_tensor* sinks;        /* float ~[B, H]: exp(sink) joins each row's sum */

  double dropout; /* the share of weights that is dropped; below 1 */
  uint64_t seed;  /* of dropout */
  /* One int64 or uint64, read on the device in place of `seed`. */
  const treadle_tensor* seed_tensor;

  treadle_dtype out_dtype; /* what `out` must have; all zero (the default) means q's */
  int32_t reserved;        /* zero */

  /* int32 [B, P]. With it k and v are [pages, page size, Hk, D], also if q is packed, and key j of
   * sequence b is row j % page size of page page_table[b, j / page size]. Needs `kv_lengths`. */
  const treadle_tensor* page_table;
  treadle_quantization k_quantization; /* a quantized k or v needs a 16-bit q */
  treadle_quantization v_quantization;

  int64_t num_splits; /* pieces into which a sequence's keys may be cut; 0 (the default) chooses */
  /* Nonzero: a sequence's bits depend on neither its batch nor its pages. */
  int32_t batch_invariant;
  int32_t deterministic; /* nonzero: the backward pass repeats bit for bit, as this one does */
} treadle_attention_args;

TREADLE_API void treadle_attention_args_init(treadle_attention_args* args, size_t struct_size);
TREADLE_API treadle_status treadle_attention_plan(treadle_context* context,
                                                  const treadle_attention_args* args,
                                                  treadle_plan* plan);
TREADLE_API treadle_status treadle_attention(treadle_context* context,
                                             const treadle_attention_args* args,
                                             const treadle_launch* launch);

/* The weights that attention applies to its values, after dropout, as `out` [B, H, Sq, Sk] of any
 * float dtype. `v` and `lse` are null. For a packed batch, Sq and Sk are any sizes that every
 * sequence fits in. Hidden weights, and those outside a sequence, are 0. Paged and quantized
 * keys, `num_splits` and `batch_invariant` are refused. */
typedef treadle_attention_args treadle_attention_probs_args;

TREADLE_API void treadle_attention_probs_args_init(treadle_attention_probs_args* args,
                                                   size_t struct_size);
TREADLE_API treadle_status treadle_attention_probs_plan(treadle_context* context,
                                                        const treadle_attention_probs_args* args,
                                                        treadle_plan* plan);
TREADLE_API treadle_status treadle_attention_probs(treadle_context* context,
                                                   const treadle_attention_probs_args* args,
                                                   const treadle_launch* launch);

/* Attention's gradients. `forward` is the call that wrote `out` and `lse`, which are both read
 * here. Its `kernel`, `num_splits` and `batch_invariant` are ignored, and paged or quantized keys
 * and values are refused. Every element of each gradient is written, with 0 where nothing depends
 * on its input. The weights are exp(s - lse), so given the merged `out` and `lse` of a longer
 * sequence, a shard of its keys gets their dk and dv, and their term of dq. */
typedef struct treadle_attention_backward_args {
  size_t struct_size;
  const char* kernel;
  const treadle_attention_args* forward;
  const treadle_tensor* d_out;   /* with the shape and dtype of `out` */
  const treadle_tensor* d_lse;   /* optional: as `lse` */
  const treadle_tensor* dq;      /* as q */
  const treadle_tensor* dk;      /* as k */
  const treadle_tensor* dv;      /* as v */
  const treadle_tensor* d_bias;  /* optional: float32, with the shape of `bias` */
  const treadle_tensor* d_sinks; /* optional: float32, with the shape of `sinks` */
} treadle_attention_backward_args;

TREADLE_API void treadle_attention_backward_args_init(treadle_attention_backward_args* args,
                                                      size_t struct_size);
TREADLE_API treadle_status treadle_attention_backward_plan(
    treadle_context* context, const treadle_attention_backward_args* args, treadle_plan* plan);
TREADLE_API treadle_status treadle_attention_backward(treadle_context* context,
                                                      const treadle_attention_backward_args* args,
                                                      const treadle_launch* launch);

/* ---- Merging attention ---------------------------------------------------------------------- */

#define TREADLE_MAX_PARTS 32

/* Joins attention's results over disjoint sets of keys: lse = log(sum of exp(lses[n])), and out =
 * sum of exp(lses[n] - lse) * outs[n]. A row of a part whose lse is -inf is not read. Packed
 * tensors lack the first axis. */
typedef struct treadle_merge_attention_args {
  size_t struct_size;
  const char* kernel;
  const treadle_tensor* outs; /* an array of `count`: [B, Sq, H, Dv], each of any float dtype */
  const treadle_tensor* lses; /* an array of `count`: float32 [B, H, Sq] */
  int64_t count;              /* from 1 to TREADLE_MAX_PARTS */
  const treadle_tensor* out;  /* [B, Sq, H, Dv], of any float dtype */
  const treadle_tensor* lse;  /* optional: float32 [B, H, Sq] */
} treadle_merge_attention_args;

TREADLE_API void treadle_merge_attention_args_init(treadle_merge_attention_args* args,
                                                   size_t struct_size);
TREADLE_API treadle_status treadle_merge_attention_plan(treadle_context* context,
                                                        const treadle_merge_attention_args* args,
                                                        treadle_plan* plan);
TREADLE_API treadle_status treadle_merge_attention(treadle_context* context,
                                                   const treadle_merge_attention_args* args,
                                                   const treadle_launch* launch);

/* The gradients of every part. `forward`'s `kernel`, `out` and `lse` are ignored. A row of a part
 * whose lse is -inf is not read, and gets gradients of 0. */
typedef struct treadle_merge_attention_backward_args {
  size_t struct_size;
  const char* kernel;
  const treadle_merge_attention_args* forward;
  const treadle_tensor* d_out;  /* with a part's shape, of any float dtype */
  const treadle_tensor* d_lse;  /* optional: float32 [B, H, Sq] */
  const treadle_tensor* d_outs; /* an array of `count`: each as its part of `outs` */
  const treadle_tensor* d_lses; /* an array of `count`: each as its part of `lses` */
} treadle_merge_attention_backward_args;

TREADLE_API void treadle_merge_attention_backward_args_init(
    treadle_merge_attention_backward_args* args, size_t struct_size);
TREADLE_API treadle_status treadle_merge_attention_backward_plan(
    treadle_context* context, const treadle_merge_attention_backward_args* args,
    treadle_plan* plan);
TREADLE_API treadle_status treadle_merge_attention_backward(
    treadle_context* context, const treadle_merge_attention_backward_args* args,
    const treadle_launch* launch);

/* ---- Rotary embedding ----------------------------------------------------------------------- */

/* Turns pairs of channels: (a, b) becomes (a cos - b sin, a sin + b cos). Pair p is channels p and
 * p + pairs, or if `interleaved` 2p and 2p + 1. Channels from 2 * pairs on are unchanged. */
typedef struct treadle_rope_args {
  size_t struct_size;
  const char* kernel;
  const treadle_tensor* x;         /* [B, S, H, D] or [S, H, D] */
  const treadle_tensor* cos;       /* [positions, pairs], of any float dtype */
  const treadle_tensor* sin;       /* as cos */
  const treadle_tensor* positions; /* optional: int32, broadcast to [B, S]; default 0, 1, 2, ... */
  const treadle_tensor* out;       /* as x, and may be x itself */
  int32_t interleaved;
  int32_t reserved; /* zero */
} treadle_rope_args;

TREADLE_API void treadle_rope_args_init(treadle_rope_args* args, size_t struct_size);
TREADLE_API treadle_status treadle_rope_plan(treadle_context* context,
                                             const treadle_rope_args* args, treadle_plan* plan);
TREADLE_API treadle_status treadle_rope(treadle_context* context, const treadle_rope_args* args,
                                        const treadle_launch* launch);

/* x's gradient, which is d_out turned back. `forward`'s `kernel`, `x` and `out` are ignored. */
typedef struct treadle_rope_backward_args {
  size_t struct_size;
  const char* kernel;
  const treadle_rope_args* forward;
  const treadle_tensor* d_out; /* [B, S, H, D] or [S, H, D] */
  const treadle_tensor* dx;    /* as d_out, and may be d_out itself */
} treadle_rope_backward_args;

TREADLE_API void treadle_rope_backward_args_init(treadle_rope_backward_args* args,
                                                 size_t struct_size);
TREADLE_API treadle_status treadle_rope_backward_plan(treadle_context* context,
                                                      const treadle_rope_backward_args* args,
                                                      treadle_plan* plan);
TREADLE_API treadle_status treadle_rope_backward(treadle_context* context,
                                                 const treadle_rope_backward_args* args,
                                                 const treadle_launch* launch);

/* ---- Appending to a cache ------------------------------------------------------------------- */

/* Writes each token's k and v to its slot, page * page size + row, quantizing them as the cache
 * asks. A negative slot is skipped. Tokens that share a slot leave it unspecified. Given cos and
 * sin, turns k on the way and q in place, as treadle_rope would. docs/cache.md has the rounding. */
typedef struct treadle_cache_append_args {
  size_t struct_size;
  const char* kernel;
  const treadle_tensor* k;         /* [B, S, Hk, D] or [S, Hk, D] */
  const treadle_tensor* v;         /* as k, with any head size Dv */
  const treadle_tensor* k_cache;   /* [pages, page size, Hk, D], of k's dtype or quantized */
  const treadle_tensor* v_cache;   /* [pages, page size, Hk, Dv], likewise */
  const treadle_tensor* slots;     /* int32 or int64, [B, S] or [S] */
  const treadle_tensor* q;         /* optional: as k, with any number of heads */
  const treadle_tensor* cos;       /* optional: [positions, pairs], of any float dtype */
  const treadle_tensor* sin;       /* as cos */
  const treadle_tensor* positions; /* optional: int32, broadcast to [B, S]; default 0, 1, 2, ... */
  treadle_quantization k_quantization; /* a quantized cache needs a 16-bit k and v */
  treadle_quantization v_quantization;
  int32_t interleaved;
  int32_t reserved; /* zero */
} treadle_cache_append_args;

TREADLE_API void treadle_cache_append_args_init(treadle_cache_append_args* args,
                                                size_t struct_size);
TREADLE_API treadle_status treadle_cache_append_plan(treadle_context* context,
                                                     const treadle_cache_append_args* args,
                                                     treadle_plan* plan);
TREADLE_API treadle_status treadle_cache_append(treadle_context* context,
                                                const treadle_cache_append_args* args,
                                                const treadle_launch* launch);

/* ---- Activations ---------------------------------------------------------------------------- */

enum {
  TREADLE_ACTIVATION_NONE = 0, /* for treadle_matmul only */
  TREADLE_ACTIVATION_SIGMOID = 1,
  TREADLE_ACTIVATION_SILU = 2,
  TREADLE_ACTIVATION_GELU = 3, /* with erf */
  TREADLE_ACTIVATION_GELU_TANH = 4,
  TREADLE_ACTIVATION_GELU_QUICK = 5,
  TREADLE_ACTIVATION_RELU = 6,
  /* g * sigmoid(alpha * g) * (clamp(value, -limit, limit) + 1), with g = min(gate, limit) */
  TREADLE_ACTIVATION_SWIGLU_OAI = 7
};

/* ---- Matmul --------------------------------------------------------------------------------- */

/* What a product may give up for speed. Sums are float32 in every case. */
enum {
  TREADLE_PRECISION_EXACT = 0, /* a float32 operand keeps its range and its precision */
  TREADLE_PRECISION_TF32 = 1,  /* a float32 operand may be rounded to TF32 */
  TREADLE_PRECISION_NARROW = 2 /* a float32 operand is rounded to its 16-bit partner's dtype */
};

/* out = activation(alpha * a @ b + bias) + beta * out. On each batch axis one size must divide the
 * other, and the smaller side repeats in runs: sizes 2 and 6 use matrices 0, 0, 0, 1, 1, 1. A
 * float32 operand may stand beside a 16-bit one. */
typedef struct treadle_matmul_args {
  size_t struct_size;
  const char* kernel;
  const treadle_tensor* a;    /* [..., M, K] */
  const treadle_tensor* b;    /* [..., K, N] */
  const treadle_tensor* bias; /* optional: [N] */
  const treadle_tensor* out;  /* [..., M, N] */
  double alpha;               /* default 1 */
  double beta;                /* with 0 (the default), `out` is not read */
  int32_t activation;         /* default none; any but swiglu_oai, which needs a value */
  int32_t precision;          /* default exact */
} treadle_matmul_args;

TREADLE_API void treadle_matmul_args_init(treadle_matmul_args* args, size_t struct_size);
TREADLE_API treadle_status treadle_matmul_plan(treadle_context* context,
                                               const treadle_matmul_args* args, treadle_plan* plan);
TREADLE_API treadle_status treadle_matmul(treadle_context* context, const treadle_matmul_args* args,
                                          const treadle_launch* launch);

enum { TREADLE_WEIGHT_GGUF = 1, TREADLE_WEIGHT_EXL3 = 2 };

/* The numbers that GGUF files give their block types. */
enum {
  TREADLE_GGUF_Q4_0 = 2,
  TREADLE_GGUF_Q5_0 = 6,
  TREADLE_GGUF_Q8_0 = 8,
  TREADLE_GGUF_Q4_K = 12,
  TREADLE_GGUF_Q5_K = 13,
  TREADLE_GGUF_Q6_K = 14
};

enum { TREADLE_CODEBOOK_3INST = 0, TREADLE_CODEBOOK_MCG = 1, TREADLE_CODEBOOK_MUL1 = 2 };

/* A layer's [N, K] weight, as its file holds it. Zero it and set `struct_size`. EXL3 pads both
 * sizes to multiples of 128, here Np and Kp. Only the first axis of `data` may have any stride: all
 * else is dense. Its kernels are listed as those of the operation "quantized_linear". */
typedef struct treadle_quantized_weight {
  size_t struct_size;
  int32_t format; /* TREADLE_WEIGHT_GGUF or TREADLE_WEIGHT_EXL3 */
  int32_t type;   /* a TREADLE_GGUF constant, or for EXL3 a TREADLE_CODEBOOK one */
  /* GGUF: uint8 [N, the bytes of a row's blocks]. EXL3: int16 [Kp / 16, Np / 16, 16 * bits]. */
  const treadle_tensor* data;
  const treadle_tensor* suh; /* EXL3: float16 [Kp] */
  const treadle_tensor* svh; /* EXL3: float16 [Np] */
  int64_t out_features;      /* N; 0 means all that `data` holds */
  int64_t in_features;       /* K; likewise */
  uint32_t multiplier;       /* of the codebooks mcg and mul1; 0 means their usual one */
  uint32_t reserved;         /* zero */
} treadle_quantized_weight;

/* out = x @ weight^T + bias. docs/matmul.md has the dtypes of this and the other products. */
typedef struct treadle_linear_args {
  size_t struct_size;
  const char* kernel;
  const treadle_tensor* x;      /* [..., K] */
  const treadle_tensor* weight; /* [N, K] */
  const treadle_tensor* bias;   /* optional: [N] */
  const treadle_tensor* out;    /* [..., N] */
  int32_t precision;            /* default exact */
  int32_t reserved;             /* zero */

  const treadle_quantized_weight* quantized_weight; /* in place of `weight` */
} treadle_linear_args;

TREADLE_API void treadle_linear_args_init(treadle_linear_args* args, size_t struct_size);
TREADLE_API treadle_status treadle_linear_plan(treadle_context* context,
                                               const treadle_linear_args* args, treadle_plan* plan);
TREADLE_API treadle_status treadle_linear(treadle_context* context, const treadle_linear_args* args,
                                          const treadle_launch* launch);

/* out = activation(x @ w_gate^T) * (x @ w_up^T). The weights may be halves of one tensor, or its
 * even and odd rows. */
typedef struct treadle_gated_linear_args {
  size_t struct_size;
  const char* kernel;
  const treadle_tensor* x;      /* [..., K] */
  const treadle_tensor* w_gate; /* [N, K] */
  const treadle_tensor* w_up;   /* as w_gate */
  const treadle_tensor* out;    /* [..., N] */
  int32_t activation;           /* default silu */
  int32_t precision;            /* default exact */
  double alpha;                 /* of swiglu_oai; default 1.702 */
  double limit;                 /* of swiglu_oai; default 7 */

  /* In place of `w_gate` and `w_up`. They have one format, but may differ in type and bits. */
  const treadle_quantized_weight* quantized_gate;
  const treadle_quantized_weight* quantized_up;
} treadle_gated_linear_args;

TREADLE_API void treadle_gated_linear_args_init(treadle_gated_linear_args* args,
                                                size_t struct_size);
TREADLE_API treadle_status treadle_gated_linear_plan(treadle_context* context,
                                                     const treadle_gated_linear_args* args,
                                                     treadle_plan* plan);
TREADLE_API treadle_status treadle_gated_linear(treadle_context* context,
                                                const treadle_gated_linear_args* args,
                                                const treadle_launch* launch);

/* out = the dense weight that gives the same layer. */
typedef struct treadle_dequantize_args {
  size_t struct_size;
  const char* kernel;
  const treadle_quantized_weight* weight;
  const treadle_tensor* out; /* [N, K], of any float dtype */
  int32_t rotated;  /* nonzero, for EXL3: out is [Np, Kp], and takes the trellis's own values */
  int32_t reserved; /* zero */
} treadle_dequantize_args;

TREADLE_API void treadle_dequantize_args_init(treadle_dequantize_args* args, size_t struct_size);
TREADLE_API treadle_status treadle_dequantize_plan(treadle_context* context,
                                                   const treadle_dequantize_args* args,
                                                   treadle_plan* plan);
TREADLE_API treadle_status treadle_dequantize(treadle_context* context,
                                              const treadle_dequantize_args* args,
                                              const treadle_launch* launch);

/* ---- RMS normalisation ---------------------------------------------------------------------- */

/* Along the last axis, out = (weight + weight_offset) * x / sqrt(mean(x^2) + eps). With a residual,
 * x is first added to it in place, and the sum as stored there is normalised. */
typedef struct treadle_rms_norm_args {
  size_t struct_size;
  const char* kernel;
  const treadle_tensor* x;        /* [..., N] */
  const treadle_tensor* weight;   /* [N], of any float dtype */
  const treadle_tensor* residual; /* optional: x's shape, in x's dtype or float32 */
  const treadle_tensor* out;      /* as x, and may be x itself */
  double eps;                     /* default 1e-6 */
  double weight_offset;           /* default 0; Gemma's is 1 */
} treadle_rms_norm_args;

TREADLE_API void treadle_rms_norm_args_init(treadle_rms_norm_args* args, size_t struct_size);
TREADLE_API treadle_status treadle_rms_norm_plan(treadle_context* context,
                                                 const treadle_rms_norm_args* args,
                                                 treadle_plan* plan);
TREADLE_API treadle_status treadle_rms_norm(treadle_context* context,
                                            const treadle_rms_norm_args* args,
                                            const treadle_launch* launch);

/* The gradients of the weight and of what was normalised. That is `forward`'s `residual` as the
 * forward call left it, whose gradient is that of both terms of the sum, or else its `x`. The other
 * of the two is ignored, as are its `kernel` and `out`. The results repeat bit for bit. */
typedef struct treadle_rms_norm_backward_args {
  size_t struct_size;
  const char* kernel;
  const treadle_rms_norm_args* forward;
  const treadle_tensor* d_out;      /* as the forward call's `out` */
  const treadle_tensor* d_residual; /* optional: as dx, to which it is added */
  const treadle_tensor* dx;         /* as what was normalised */
  const treadle_tensor* d_weight;   /* optional: float32 [N] */
} treadle_rms_norm_backward_args;

TREADLE_API void treadle_rms_norm_backward_args_init(treadle_rms_norm_backward_args* args,
                                                     size_t struct_size);
TREADLE_API treadle_status treadle_rms_norm_backward_plan(
    treadle_context* context, const treadle_rms_norm_backward_args* args, treadle_plan* plan);
TREADLE_API treadle_status treadle_rms_norm_backward(treadle_context* context,
                                                     const treadle_rms_norm_backward_args* args,
                                                     const treadle_launch* launch);

/* ---- Hadamard ------------------------------------------------------------------------------- */

/* For each run of `block` elements along the last axis, out = post * (scale / sqrt(block)) *
 * H (pre * x). For a power of two, H[i, j] = (-1)^popcount(i & j). For m times a power of two, H is
 * the Kronecker product of an m x m matrix with that: `base`, or a built-in one of order 12, 20 or
 * 28. */
typedef struct treadle_hadamard_args {
  size_t struct_size;
  const char* kernel;
  const treadle_tensor* x;    /* [..., N] */
  const treadle_tensor* pre;  /* optional: [N] */
  const treadle_tensor* post; /* optional: [N] */
  const treadle_tensor* out;  /* as x, and may be x itself */
  int64_t block;              /* 0 (the default) means N */
  double scale;               /* default 1 */
  const treadle_tensor* base; /* optional: [m, m], of order up to 172 */
  int32_t transpose;          /* nonzero: applies H's transpose */
  int32_t reserved;           /* zero */
} treadle_hadamard_args;

TREADLE_API void treadle_hadamard_args_init(treadle_hadamard_args* args, size_t struct_size);
TREADLE_API treadle_status treadle_hadamard_plan(treadle_context* context,
                                                 const treadle_hadamard_args* args,
                                                 treadle_plan* plan);
TREADLE_API treadle_status treadle_hadamard(treadle_context* context,
                                            const treadle_hadamard_args* args,
                                            const treadle_launch* launch);

/* Two of treadle_hadamard in one launch. They share their dtype, their matrix and their scale. */
typedef struct treadle_hadamard_pair_args {
  size_t struct_size;
  const char* kernel;
  const treadle_tensor* x[2];
  const treadle_tensor* pre[2];
  const treadle_tensor* post[2];
  const treadle_tensor* out[2];
  int64_t block;
  double scale;
  const treadle_tensor* base;
  int32_t transpose;
  int32_t reserved; /* zero */
} treadle_hadamard_pair_args;

TREADLE_API void treadle_hadamard_pair_args_init(treadle_hadamard_pair_args* args,
                                                 size_t struct_size);
TREADLE_API treadle_status treadle_hadamard_pair_plan(treadle_context* context,
                                                      const treadle_hadamard_pair_args* args,
                                                      treadle_plan* plan);
TREADLE_API treadle_status treadle_hadamard_pair(treadle_context* context,
                                                 const treadle_hadamard_pair_args* args,
                                                 const treadle_launch* launch);

/* Transforms each block as treadle_hadamard does with a scale of 1, and quantizes it: the result is
 * values * scales, with one scale for each block. */
typedef struct treadle_hadamard_quantize_args {
  size_t struct_size;
  const char* kernel;
  const treadle_tensor* x;      /* [..., N] */
  const treadle_tensor* pre;    /* optional: [N] */
  const treadle_tensor* values; /* int8 or float8 e4m3fn [..., N] */
  const treadle_tensor* scales; /* float32 [..., N / block] */
  int64_t block;                /* 0 (the default) means N */
} treadle_hadamard_quantize_args;

TREADLE_API void treadle_hadamard_quantize_args_init(treadle_hadamard_quantize_args* args,
                                                     size_t struct_size);
TREADLE_API treadle_status treadle_hadamard_quantize_plan(
    treadle_context* context, const treadle_hadamard_quantize_args* args, treadle_plan* plan);
TREADLE_API treadle_status treadle_hadamard_quantize(treadle_context* context,
                                                     const treadle_hadamard_quantize_args* args,
                                                     const treadle_launch* launch);

/* ---- Gated activations ---------------------------------------------------------------------- */

enum { TREADLE_GATE_SECOND = 0, TREADLE_GATE_FIRST = 1, TREADLE_GATE_EVEN = 2 };

/* Cuts axis `dim` of x into a gate and a value: out = activation(gate) * value. */
typedef struct treadle_glu_args {
  size_t struct_size;
  const char* kernel;
  const treadle_tensor* x;
  const treadle_tensor* out; /* as x, with half of axis `dim` */
  int64_t dim;               /* default -1 */
  int32_t activation;        /* default sigmoid */
  int32_t gate;              /* the second half (default), the first half, or the even entries */
  double alpha;              /* of swiglu_oai; default 1.702 */
  double limit;              /* of swiglu_oai; default 7 */
} treadle_glu_args;

TREADLE_API void treadle_glu_args_init(treadle_glu_args* args, size_t struct_size);
TREADLE_API treadle_status treadle_glu_plan(treadle_context* context, const treadle_glu_args* args,
                                            treadle_plan* plan);
TREADLE_API treadle_status treadle_glu(treadle_context* context, const treadle_glu_args* args,
                                       const treadle_launch* launch);

/* x's gradient. `forward`'s `kernel` and `out` are ignored. */
typedef struct treadle_glu_backward_args {
  size_t struct_size;
  const char* kernel;
  const treadle_glu_args* forward;
  const treadle_tensor* d_out; /* as the forward call's `out` */
  const treadle_tensor* dx;    /* as x */
} treadle_glu_backward_args;

TREADLE_API void treadle_glu_backward_args_init(treadle_glu_backward_args* args,
                                                size_t struct_size);
TREADLE_API treadle_status treadle_glu_backward_plan(treadle_context* context,
                                                     const treadle_glu_backward_args* args,
                                                     treadle_plan* plan);
TREADLE_API treadle_status treadle_glu_backward(treadle_context* context,
                                                const treadle_glu_backward_args* args,
                                                const treadle_launch* launch);

/* out = activation(gate) * value, all of one shape. */
typedef struct treadle_gated_args {
  size_t struct_size;
  const char* kernel;
  const treadle_tensor* gate;
  const treadle_tensor* value;
  const treadle_tensor* out; /* may be gate or value itself */
  int32_t activation;        /* default silu */
  int32_t reserved;          /* zero */
  double alpha;              /* of swiglu_oai; default 1.702 */
  double limit;              /* of swiglu_oai; default 7 */
} treadle_gated_args;

TREADLE_API void treadle_gated_args_init(treadle_gated_args* args, size_t struct_size);
TREADLE_API treadle_status treadle_gated_plan(treadle_context* context,
                                              const treadle_gated_args* args, treadle_plan* plan);
TREADLE_API treadle_status treadle_gated(treadle_context* context, const treadle_gated_args* args,
                                         const treadle_launch* launch);

/* The gradients of the gate and the value. `forward`'s `kernel` and `out` are ignored. Without its
 * `value` this is the gradient of activation(gate) alone, for any activation but swiglu_oai. */
typedef struct treadle_gated_backward_args {
  size_t struct_size;
  const char* kernel;
  const treadle_gated_args* forward;
  const treadle_tensor* d_out;   /* as gate */
  const treadle_tensor* d_gate;  /* as gate */
  const treadle_tensor* d_value; /* as gate; given exactly if `value` is */
} treadle_gated_backward_args;

TREADLE_API void treadle_gated_backward_args_init(treadle_gated_backward_args* args,
                                                  size_t struct_size);
TREADLE_API treadle_status treadle_gated_backward_plan(treadle_context* context,
                                                       const treadle_gated_backward_args* args,
                                                       treadle_plan* plan);
TREADLE_API treadle_status treadle_gated_backward(treadle_context* context,
                                                  const treadle_gated_backward_args* args,
                                                  const treadle_launch* launch);

/* NOLINTEND(modernize-*) */

#ifdef __cplusplus
}
#endif

#endif /* TREADLE_TREADLE_H_ */
