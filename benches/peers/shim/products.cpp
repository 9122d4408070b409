// ggml's products behind a C interface. It is built once on llama.cpp, and once on ik_llama.cpp.
#include <strings.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <vector>

#include "ggml-alloc.h"
#include "ggml-backend.h"

#ifdef IK

static void start() { ggml_free(ggml_init({0, nullptr, true})); }

// Its interleaved layouts are types of their own, which are quantized to directly.
static ggml_backend_buffer_type_t repacking_buffer() { return nullptr; }

static void encode_and_decode(ggml_type type, float *values, char *encoded, size_t rows, size_t cols, const float *importance) {
  ggml_quantize_chunk(type, values, encoded, 0, rows, cols, importance, nullptr);
  // A name that ends in _r8 says that 8 rows are interleaved, and decoded together.
  const char *suffix = strstr(ggml_type_name(type), "_r");
  size_t together = suffix ? atoi(suffix + 2) : 1;
  auto to_float = ggml_internal_get_type_traits(type).to_float;
  for (size_t row = 0; to_float && row < rows; row += together)
    to_float(encoded + row * ggml_row_size(type, cols), values + row * cols, together * cols);
}

#ifdef PRODUCTS_ONLY
// A build without flash attention still refers to these. No product calls them.
extern "C" void iqk_fa_work_buffer_size() { abort(); }
extern "C" void iqk_flash_attn_noalibi() { abort(); }
#endif

#else
#include "ggml-cpu.h"

static void start() {
  ggml_log_set([](ggml_log_level level, const char *text, void *) { if (level == GGML_LOG_LEVEL_ERROR) fputs(text, stderr); }, nullptr);
  ggml_cpu_init();
}

static ggml_backend_buffer_type_t repacking_buffer() {
  ggml_backend_reg_t cpu = ggml_backend_cpu_reg();
  auto extras = (ggml_backend_dev_get_extra_bufts_t)ggml_backend_reg_get_proc_address(cpu, "ggml_backend_dev_get_extra_bufts");
  for (auto *type = extras(ggml_backend_reg_dev_get(cpu, 0)); *type; ++type)
    if (strstr(ggml_backend_buft_name(*type), "REPACK")) return *type;
  return nullptr;
}

static void encode_and_decode(ggml_type type, float *values, char *encoded, size_t rows, size_t cols, const float *importance) {
  ggml_quantize_chunk(type, values, encoded, 0, rows, cols, importance);
  ggml_get_type_traits(type)->to_float(encoded, values, rows * cols);
}

#endif

// It is GGML_TYPE_COUNT if there is none.
static ggml_type find_type(const char *name) {
  start();
  for (int number = 0; number < GGML_TYPE_COUNT; ++number) {
    const char *candidate = ggml_type_name(ggml_type(number));
    if (candidate && !strcasecmp(candidate, name)) return ggml_type(number);
  }
  return GGML_TYPE_COUNT;
}

static ggml_type type_called(const char *name) {
  ggml_type type = find_type(name);
  if (type == GGML_TYPE_COUNT) GGML_ABORT("no type is called %s", name);
  return type;
}

// For a race of speeds. The lattice types take seconds for a million weights, so a band of rows that repeats the
// first one is copied.
static void encode_for_speed(ggml_type type, float *values, char *encoded, size_t rows, size_t cols) {
  const size_t band = std::min<size_t>(64, rows), row_bytes = ggml_row_size(type, cols);
  const std::vector<float> first(values, values + band * cols), even(cols, 1);
  for (size_t row = 0; row < rows; row += band) {
    size_t count = std::min(band, rows - row);
    if (row > 0 && std::equal(first.begin(), first.begin() + count * cols, values + row * cols)) {
      std::copy_n(values, count * cols, values + row * cols);
      std::copy_n(encoded, count * row_bytes, encoded + row * row_bytes);
    } else {
      const float *importance = ggml_quantize_requires_imatrix(type) ? even.data() : nullptr;
      encode_and_decode(type, values + row * cols, encoded + row * row_bytes, count, cols, importance);
    }
  }
}

static ggml_context *context_for(size_t tensors) {
  return ggml_init({tensors * ggml_tensor_overhead() + ggml_graph_overhead_custom(2 * tensors, false), nullptr, true});
}

struct Shape {
  size_t matrices, rows, cols;
};

struct Weights {
  // The tensors live here, not in a context, of which ik_llama.cpp has too few for a whole race.
  std::vector<char> memory;
  ggml_backend_buffer_t buffer;
  std::vector<ggml_tensor *> copies;
};

// Copies of `encoded` for each shape in turn, or null if `repack` cannot be granted.
static Weights *load(ggml_type type, bool repack, const std::vector<Shape> &shapes, const char *encoded) {
  auto buffer_type = repack ? repacking_buffer() : ggml_backend_cpu_buffer_type();
  if (!buffer_type) return nullptr;
  auto *weights = new Weights{std::vector<char>(shapes.size() * ggml_tensor_overhead()), nullptr, {}};
  ggml_context *context = ggml_init({weights->memory.size(), weights->memory.data(), true});
  for (auto [matrices, rows, cols] : shapes) weights->copies.push_back(ggml_new_tensor_3d(context, type, cols, rows, matrices));
  weights->buffer = ggml_backend_alloc_ctx_tensors_from_buft(context, buffer_type);
  ggml_free(context);
  if (repack && !weights->copies[0]->extra) {
    ggml_backend_buffer_free(weights->buffer);
    delete weights;
    return nullptr;
  }
  for (auto *copy : weights->copies) ggml_backend_tensor_set(copy, encoded, 0, ggml_nbytes(copy));
  return weights;
}

struct Graph {
  ggml_context *context;
  ggml_backend_buffer_t buffer;
  ggml_backend_t backend;
  ggml_cgraph *graph;
  ggml_tensor *output;
};

static Graph *new_graph(size_t tensors, int threads) {
  auto *g = new Graph{context_for(tensors), nullptr, ggml_backend_cpu_init(), nullptr, nullptr};
  ggml_backend_cpu_set_n_threads(g->backend, threads);
  g->graph = ggml_new_graph_custom(g->context, tensors, false);
  return g;
}

extern "C" {

int shim_has_avx512() { return ggml_cpu_has_avx512(); }

bool shim_has_type(const char *type_name) { return find_type(type_name) != GGML_TYPE_COUNT; }

// The length of a row must be a multiple of this.
size_t shim_block_length(const char *type_name) { return ggml_blck_size(type_called(type_name)); }

size_t shim_row_bytes(const char *type_name, size_t cols) { return ggml_row_size(type_called(type_name), cols); }

// Replaces `values` with what they decode to. `importance` has a value for each column.
void shim_round_trip(const char *type_name, float *values, size_t rows, size_t cols, const float *importance) {
  ggml_type type = type_called(type_name);
  std::vector<char> encoded(rows * ggml_row_size(type, cols));
  encode_and_decode(type, values, encoded.data(), rows, cols, importance);
}

// `encoded` has room for the rows. `values` are replaced with what they decode to.
void shim_encode(const char *type_name, float *values, size_t rows, size_t cols, char *encoded) {
  encode_for_speed(type_called(type_name), values, encoded, rows, cols);
}

void shim_free_weights(Weights *weights) {
  ggml_backend_buffer_free(weights->buffer);
  delete weights;
}

// Copies of a matrix, or null if this type cannot repack it.
// `values` are replaced with what they decode to.
Weights *shim_weights(const char *type_name, bool repack, float *values, size_t rows, size_t cols, size_t count) {
  ggml_type type = type_called(type_name);
  std::vector<char> encoded(rows * ggml_row_size(type, cols));
  encode_for_speed(type, values, encoded.data(), rows, cols);
  return load(type, repack, std::vector<Shape>(count, {1, rows, cols}), encoded.data());
}

// A stack of experts, or null if this type cannot repack it.
Weights *shim_stack(const char *type_name, bool repack, const char *encoded, size_t experts, size_t rows, size_t cols) {
  return load(type_called(type_name), repack, {{experts, rows, cols}}, encoded);
}

// One graph with all the products, as a model has, over the first `distinct` copies in turn.
Graph *shim_graph(Weights *weights, const float *x, size_t batch, size_t products, size_t distinct, int threads) {
  Graph *g = new_graph(2 * products + 2, threads);
  ggml_tensor *input = ggml_new_tensor_2d(g->context, GGML_TYPE_F32, weights->copies[0]->ne[0], batch);
  g->output = ggml_new_tensor_2d(g->context, GGML_TYPE_F32, weights->copies[0]->ne[1], batch);
  g->buffer = ggml_backend_alloc_ctx_tensors(g->context, g->backend);
  ggml_backend_tensor_set(input, x, 0, ggml_nbytes(input));
  // A product that is skipped must not find an earlier one's results here.
  memset(g->output->data, 0xFF, ggml_nbytes(g->output));
  for (size_t i = 0; i < products; ++i) {
    ggml_tensor *product = ggml_mul_mat(g->context, weights->copies[i % distinct], input);
    // All write to one output, as the other contenders do.
    product->data = g->output->data;
    product->buffer = g->output->buffer;
    ggml_build_forward_expand(g->graph, product);
  }
  return g;
}

// The gated network of a mixture of experts, as the library's own models have it. It runs once for each of
// `rounds` sets of choices, which are [rounds, tokens, per_token].
Graph *shim_mixture(Weights *const stacks[3], const float *x, const int32_t *choices, size_t rounds, size_t tokens, size_t per_token, int threads) {
  ggml_tensor *gate = stacks[0]->copies[0], *up = stacks[1]->copies[0], *down = stacks[2]->copies[0];
  Graph *g = new_graph(6 * rounds + 4, threads);
  ggml_tensor *input = ggml_new_tensor_3d(g->context, GGML_TYPE_F32, gate->ne[0], 1, tokens);
  std::vector<ggml_tensor *> chosen;
  for (size_t round = 0; round < rounds; ++round) {
    ggml_tensor *ids = chosen.emplace_back(ggml_new_tensor_2d(g->context, GGML_TYPE_I32, per_token, tokens));
#ifdef IK
    ggml_tensor *gated = ggml_moe_up_gate(g->context, up, gate, input, ids, GGML_UNARY_OP_SILU);
#else
    ggml_tensor *gated = ggml_swiglu_split(g->context, ggml_mul_mat_id(g->context, gate, input, ids), ggml_mul_mat_id(g->context, up, input, ids));
#endif
    g->output = ggml_mul_mat_id(g->context, down, gated, ids);
    ggml_build_forward_expand(g->graph, g->output);
  }
  g->buffer = ggml_backend_alloc_ctx_tensors(g->context, g->backend);
  ggml_backend_tensor_set(input, x, 0, ggml_nbytes(input));
  for (size_t round = 0; round < rounds; ++round)
    ggml_backend_tensor_set(chosen[round], choices + round * tokens * per_token, 0, ggml_nbytes(chosen[round]));
  return g;
}

void shim_run(Graph *g) { ggml_backend_graph_compute(g->backend, g->graph); }

void shim_finish(Graph *g, float *y) {
  ggml_backend_tensor_get(g->output, y, 0, ggml_nbytes(g->output));
  ggml_backend_buffer_free(g->buffer);
  ggml_backend_free(g->backend);
  ggml_free(g->context);
  delete g;
}
}
