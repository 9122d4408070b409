/* packmat's C interface. This file is generated from the Rust source.
 *
 * A function that can fail returns a packmat_status, and packmat_last_error() then gives the cause. Unless
 * packmat itself is at fault, it leaves its outputs as they were. A null pointer is an error unless a comment
 * allows it; any other pointer must be valid for what its comment describes. Strings end in a zero. Models and
 * weights may be used by several threads at once, and an engine by one at a time. */

#ifndef PACKMAT_H
#define PACKMAT_H

#include <stddef.h>
#include <stdint.h>

// How a call ended.
typedef enum packmat_status {
  // It succeeded.
  PACKMAT_STATUS_OK = 0,
  // A pointer is null, the arguments do not fit each other, or a file is damaged.
  PACKMAT_STATUS_INVALID = 1,
  // The system could not read or write a file.
  PACKMAT_STATUS_IO = 2,
  // No tensor has that name.
  PACKMAT_STATUS_NOT_FOUND = 3,
  // The request is sound, but packmat cannot do it, or it is past a limit.
  PACKMAT_STATUS_UNSUPPORTED = 4,
  // packmat itself is at fault.
  PACKMAT_STATUS_INTERNAL = 5,
} packmat_status;

// The threads and the memory that products and attention use.
typedef struct packmat_engine packmat_engine;

// The named tensors of a file or a folder.
typedef struct packmat_model packmat_model;

// A matrix of `[rows, cols]`, which turns `cols` inputs into `rows` results, or a stack of such matrices.
typedef struct packmat_weights packmat_weights;

// The type of inputs or results: PACKMAT_F32, PACKMAT_F16 or PACKMAT_BF16.
typedef uint32_t packmat_float_type;

// The queries, the keys or the values of some tokens, at any alignment. During a call, nothing may write
// between their first byte and their last.
typedef struct packmat_heads {
  // The first number.
  const void *values;
  // The number of tokens.
  size_t tokens;
  // The number of heads of each, up to 65,536.
  size_t heads;
  // The numbers in a head, up to 1,024.
  size_t head_len;
  // The bytes from one token to the next, or 0 for `heads` times the head's stride.
  size_t token_stride;
  // The bytes from one head to the next, or 0 if they follow each other.
  size_t head_stride;
  // The type of the numbers, which may also be PACKMAT_Q8_0.
  packmat_float_type float_type;
} packmat_heads;

// The place for the results of a product or of attention. From its first value to its last, it may overlap no other operand, and
// no other thread may use it during a call.
typedef struct packmat_results {
  // The first value.
  void *values;
  // The number of inputs, or of choices in a routed product.
  size_t rows;
  // The number of values in each. For a product, it must be the weights' `rows`.
  size_t cols;
  // The values from the start of one row to the next, or 0 for `cols`.
  size_t stride;
  // The type of the values.
  packmat_float_type float_type;
} packmat_results;

// How coarsely a product may round: PACKMAT_EXACT, PACKMAT_FAST or PACKMAT_INT8.
typedef uint32_t packmat_precision;

// A batch of inputs, each a row. During a call, nothing may write between its first value and its last.
typedef struct packmat_inputs {
  // The first value.
  const void *values;
  // The number of inputs.
  size_t rows;
  // The number of values in each. For a product, it must be the weights' `cols`.
  size_t cols;
  // The values from the start of one row to the next, or 0 for `cols`.
  size_t stride;
  // The type of the values.
  packmat_float_type float_type;
} packmat_inputs;

// One sequence's `softmax(scale * queries * transposed keys + mask) * values`, for each head. Neighbouring heads of
// queries share one of the keys and values. The queries belong to the last tokens. One that sees none gives zeros.
typedef struct packmat_attention {
  // Their heads are a multiple of the keys'.
  struct packmat_heads queries;
  // Their heads are as long as the queries'.
  struct packmat_heads keys;
  // They have the keys' tokens and heads, of any length.
  struct packmat_heads values;
  // A row in f32 for each query, in which its heads stand side by side.
  struct packmat_results results;
  // How coarsely it may round. PACKMAT_FAST is exact here.
  packmat_precision precision;
  // Unless this is 0, a query sees no later token.
  uint32_t causal;
  // Unless this is 0, a query sees only tokens that are less than so many from its own.
  size_t window;
  // What the scores are multiplied by, or 0 for one over the root of a head's length.
  float scale;
  // Unless this is 0, each scaled score becomes `soft_cap * tanh(score / soft_cap)`.
  float soft_cap;
  // Unless its values are null, they are added to the scores, and minus infinity hides a token. It has a column
  // for each token, and a row for each query, or for each query of each head in turn.
  struct packmat_inputs mask;
  // ALiBi's slope for each head of queries, or null. It multiplies the mask, or else the negative distances.
  const float *slopes;
  // For each head of queries, one more score that gathers no value; or null.
  const float *sinks;
} packmat_attention;

// One thread's part of a product.
typedef void (*packmat_work)(void *argument, size_t thread);

// Threads that the caller lends. They need not start together. Work of a few microseconds is shared too,
// which suits threads that spin while they wait.
typedef struct packmat_threads {
  // How many there are, the calling one included if it takes part.
  size_t count;
  // Calls `work(argument, thread)` on each of them with its number, which is below `count`, and returns
  // when all have returned. If `count` is 1, it may be null, and all work stays on the calling thread.
  void (*run)(void *context, packmat_work work, void *argument);
  // What `run` gets first. It may be null.
  void *context;
} packmat_threads;

// The function of each result, after the bias.
typedef uint32_t packmat_activation;

// One product: `results = activation(inputs * transposed weights + bias)`.
typedef struct packmat_product {
  // A matrix, or a stack for a routed product.
  const struct packmat_weights *weights;
  // Where its results go.
  struct packmat_results results;
  // How coarsely it may round.
  packmat_precision precision;
  // The function of each result.
  packmat_activation activation;
  // A value for each row of the weights, and of each expert. Without a bias it may be null.
  const float *bias;
  // The number of those values, or 0.
  size_t bias_count;
  // Unless this is 0, the results are added to the values that are there.
  uint32_t adds;
} packmat_product;

// A tensor's description. Its pointers last as long as the model is open.
typedef struct packmat_tensor_info {
  // Its name.
  const char *name;
  // Its type, such as "bf16", "tcq4" or "q4_k".
  const char *type_name;
  // The number of its dimensions.
  size_t rank;
  // Its dimensions, with the outermost first.
  const size_t *shape;
  // The size of its values in the file.
  size_t stored_bytes;
} packmat_tensor_info;

// ggml's blocks of 32 bytes with a scale. Only queries, keys and values may have this type.
#define PACKMAT_Q8_0 3

// A float of 32 bits.
#define PACKMAT_F32 0

// IEEE 754's float of 16 bits.
#define PACKMAT_F16 1

// The upper 16 bits of a float.
#define PACKMAT_BF16 2

// No more than a sum of floats does.
#define PACKMAT_EXACT 0

// To integers of 16 bits.
#define PACKMAT_FAST 1

// To integers of 8 bits, which is fastest, and suits weights of 8 bits or fewer.
#define PACKMAT_INT8 2

// None.
#define PACKMAT_IDENTITY 0

// ReLU.
#define PACKMAT_RELU 1

// GELU in its tanh form.
#define PACKMAT_GELU_TANH 2

// The exact GELU.
#define PACKMAT_GELU_ERF 3

// SiLU.
#define PACKMAT_SILU 4

// The logistic function.
#define PACKMAT_SIGMOID 5

// The hyperbolic tangent.
#define PACKMAT_TANH 6

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

// The library's version, such as "0.2.0".
const char *packmat_version(void);

// Computes the attention of `count` sequences, which may differ in all their lengths and settings.
enum packmat_status packmat_attend(struct packmat_engine *engine,
                                   const struct packmat_attention *sequences,
                                   size_t count);

// Makes an engine on `threads`, which it copies. If that is null, large products run on a pool of packmat's,
// which has a thread for each core unless the variable RAYON_NUM_THREADS gives another number.
enum packmat_status packmat_engine_new(const struct packmat_threads *threads,
                                       struct packmat_engine **engine);

// Frees an engine, which may be null, and its memory.
void packmat_engine_free(struct packmat_engine *engine);

// Computes `count` products of the same inputs, such as those for the queries, the keys and the values.
// That is faster than a call for each.
enum packmat_status packmat_multiply(struct packmat_engine *engine,
                                     const struct packmat_inputs *inputs,
                                     const struct packmat_product *products,
                                     size_t count);

// Multiplies each token with the experts that it chose from a stack. `choices` holds `tokens * per_token`
// numbers of experts, and the results have a row for each of those. The inputs have a row for each token, or
// else for each choice. Weighting a token's rows and adding them up is left to the caller.
enum packmat_status packmat_multiply_routed(struct packmat_engine *engine,
                                            const struct packmat_inputs *inputs,
                                            const uint32_t *choices,
                                            size_t tokens,
                                            size_t per_token,
                                            const struct packmat_product *product);

// Opens an .sbs, GGUF, safetensors or .npy file, a model's folder, or anything else that the command reads.
// Files are mapped, so nothing may write to them while the model or any of its weights are in use.
enum packmat_status packmat_model_open(const char *path,
                                       struct packmat_model **model);

// Closes a model, which may be null. Weights that came from it stay usable.
void packmat_model_close(struct packmat_model *model);

// Gives the number of the model's tensors.
enum packmat_status packmat_model_tensor_count(const struct packmat_model *model, size_t *count);

// Describes the tensor at `index`, which is below their number.
enum packmat_status packmat_model_tensor(const struct packmat_model *model,
                                         size_t index,
                                         struct packmat_tensor_info *info);

// Decodes a whole tensor, such as a bias or a norm, into its `count` values.
enum packmat_status packmat_model_read(const struct packmat_model *model,
                                       const char *name,
                                       float *values,
                                       size_t count);

// Packs all that packmat_model_open() takes into a GGUF file if the name `output` ends in ".gguf", and
// otherwise into an .sbs file, as the command `packmat pack` does. It works on packmat's pool of threads. The file appears whole or not at all,
// and replaces no input other than the source's own file.
//
// `codec` is that of the weight matrices, such as "tcq4" or "q4_k_m", or null for 8 bits. Below 8 bits, a
// language model calibrates itself, which takes minutes and makes the error far smaller. Unless `calibration` is null, it
// names a file of statistics or an importance matrix to use instead, or is "none".
enum packmat_status packmat_pack(const char *source,
                                 const char *output,
                                 const char *codec,
                                 const char *calibration);

// The message of this thread's last failure, in UTF-8, or an empty string. It lasts until the next failure.
const char *packmat_last_error(void);

// Gives a model's matrix, without a copy.
enum packmat_status packmat_model_weights(const struct packmat_model *model,
                                          const char *name,
                                          struct packmat_weights **weights);

// Gives a model's tensor of `[experts, rows, cols]` as a stack, without a copy.
enum packmat_status packmat_model_experts(const struct packmat_model *model,
                                          const char *name,
                                          struct packmat_weights **weights);

// Views `size` bytes of the caller's, at any alignment, as `experts` matrices of `[rows, cols]`. For one
// matrix, `experts` is 1. The bytes are not copied, and must stay unchanged until the weights are freed.
//
// `type_name` is one of packmat's or ggml's, such as "f16" or "q4_K". Rows start `stride` bytes apart. With a
// stride of 0 they follow each other, and `size` must be exactly theirs.
enum packmat_status packmat_weights_view(const char *type_name,
                                         const void *bytes,
                                         size_t size,
                                         size_t experts,
                                         size_t rows,
                                         size_t cols,
                                         size_t stride,
                                         struct packmat_weights **weights);

// Encodes `experts` matrices of `[rows, cols]` into weights that own their memory. For one matrix, `experts`
// is 1. `codec` is one that `packmat pack` takes, such as "i8" or "q4_k".
enum packmat_status packmat_weights_encode(const char *codec,
                                           const float *values,
                                           size_t experts,
                                           size_t rows,
                                           size_t cols,
                                           struct packmat_weights **weights);

// Frees weights, which may be null.
void packmat_weights_free(struct packmat_weights *weights);

// Gives the shape of the matrix, or of each in a stack.
enum packmat_status packmat_weights_shape(const struct packmat_weights *weights,
                                          size_t *rows,
                                          size_t *cols);

// Decodes the `count` rows that `rows` lists into `count * cols` values, as an embedding does.
enum packmat_status packmat_weights_decode_rows(const struct packmat_weights *weights,
                                                const uint32_t *rows,
                                                size_t count,
                                                float *values);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* PACKMAT_H */
