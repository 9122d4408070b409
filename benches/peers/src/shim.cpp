// The few things that the race asks of ggml and llama.cpp, behind a C interface.
#include <chrono>
#include <cstring>
#include <string>
#include <vector>

#include "ggml-alloc.h"
#include "ggml-backend.h"
#include "ggml-cpu.h"
#include "gguf.h"
#include "llama.h"

static void quiet(ggml_log_level level, const char *text, void *) {
  if (level == GGML_LOG_LEVEL_ERROR) fputs(text, stderr);
}

static ggml_context *context_for(size_t tensors) {
  return ggml_init({tensors * ggml_tensor_overhead() + ggml_graph_overhead_custom(2 * tensors, false), nullptr, true});
}

static ggml_backend_buffer_type_t repacking_buffer() {
  ggml_backend_reg_t cpu = ggml_backend_cpu_reg();
  auto extras = (ggml_backend_dev_get_extra_bufts_t)ggml_backend_reg_get_proc_address(cpu, "ggml_backend_dev_get_extra_bufts");
  for (auto *type = extras(ggml_backend_reg_dev_get(cpu, 0)); *type; ++type)
    if (strstr(ggml_backend_buft_name(*type), "REPACK")) return *type;
  return nullptr;
}

struct Weights {
  ggml_context *context;
  ggml_backend_buffer_t buffer;
  std::vector<ggml_tensor *> copies;
};

struct Graph {
  ggml_context *context;
  ggml_backend_buffer_t buffer;
  ggml_backend_t backend;
  ggml_cgraph *graph;
  ggml_tensor *output;
};

extern "C" {

int shim_has_avx2() { return ggml_cpu_has_avx2(); }
int shim_has_avx512() { return ggml_cpu_has_avx512(); }

void shim_free_weights(Weights *weights) {
  ggml_backend_buffer_free(weights->buffer);
  ggml_free(weights->context);
  delete weights;
}

// At least `bytes` of copies of a matrix, or null if this type cannot hold or repack it.
// `values` are replaced with what they decode to.
Weights *shim_weights(const char *type_name, bool repack, float *values, size_t rows, size_t cols, size_t bytes, size_t *count) {
  llama_log_set(quiet, nullptr);
  ggml_cpu_init();
  int number = 0;
  while (!ggml_type_name(ggml_type(number)) || strcmp(ggml_type_name(ggml_type(number)), type_name)) ++number;
  auto type = ggml_type(number);
  auto buffer_type = repack ? repacking_buffer() : ggml_backend_cpu_buffer_type();
  if (cols % ggml_blck_size(type) || !buffer_type) return nullptr;
  std::vector<char> encoded(rows * ggml_row_size(type, cols));
  ggml_quantize_chunk(type, values, encoded.data(), 0, rows, cols, nullptr);
  if (type != GGML_TYPE_F32) ggml_get_type_traits(type)->to_float(encoded.data(), values, rows * cols);

  *count = (bytes + encoded.size() - 1) / encoded.size();
  auto *weights = new Weights{context_for(*count), nullptr, {}};
  for (size_t i = 0; i < *count; ++i) weights->copies.push_back(ggml_new_tensor_2d(weights->context, type, cols, rows));
  weights->buffer = ggml_backend_alloc_ctx_tensors_from_buft(weights->context, buffer_type);
  if (repack && !weights->copies[0]->extra) return shim_free_weights(weights), nullptr;
  for (auto *copy : weights->copies) ggml_backend_tensor_set(copy, encoded.data(), 0, encoded.size());
  return weights;
}

// One graph with all the products, as a model has, over the first `distinct` copies in turn.
Graph *shim_graph(Weights *weights, const float *x, size_t batch, size_t products, size_t distinct, int threads) {
  auto *g = new Graph{context_for(2 * products + 2), nullptr, ggml_backend_cpu_init(), nullptr, nullptr};
  ggml_backend_cpu_set_n_threads(g->backend, threads);
  g->graph = ggml_new_graph_custom(g->context, 2 * products + 2, false);
  ggml_tensor *input = ggml_new_tensor_2d(g->context, GGML_TYPE_F32, weights->copies[0]->ne[0], batch);
  g->output = ggml_new_tensor_2d(g->context, GGML_TYPE_F32, weights->copies[0]->ne[1], batch);
  g->buffer = ggml_backend_alloc_ctx_tensors(g->context, g->backend);
  ggml_backend_tensor_set(input, x, 0, ggml_nbytes(input));
  for (size_t i = 0; i < products; ++i) {
    ggml_tensor *product = ggml_mul_mat(g->context, weights->copies[i % distinct], input);
    // All write to one output, as the other contenders do.
    product->data = g->output->data;
    product->buffer = g->output->buffer;
    ggml_build_forward_expand(g->graph, product);
  }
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

gguf_context *shim_gguf() {
  gguf_context *file = gguf_init_empty();
  gguf_set_val_str(file, "general.architecture", "llama");
  gguf_set_val_str(file, "tokenizer.ggml.model", "none");
  gguf_set_val_f32(file, "llama.attention.layer_norm_rms_epsilon", 1e-5f);
  return file;
}

void shim_gguf_size(gguf_context *file, const char *key, uint32_t value) { gguf_set_val_u32(file, key, value); }

// `values` must live until the file is written.
void shim_gguf_tensor(gguf_context *file, const char *name, float *values, size_t rows, size_t cols) {
  ggml_context *context = context_for(1);
  ggml_tensor *tensor = ggml_set_name(ggml_new_tensor_2d(context, GGML_TYPE_F32, cols, rows), name);
  tensor->data = values;
  gguf_add_tensor(file, tensor);
  ggml_free(context);
}

// Writes the model, and quantizes it as llama.cpp's own tool does.
bool shim_gguf_write(gguf_context *file, const char *f32_path, const char *q8_path, const char *q4_path) {
  llama_log_set(quiet, nullptr);
  llama_backend_init();
  bool written = gguf_write_to_file(file, f32_path, false);
  gguf_free(file);
  auto q8 = llama_model_quantize_default_params(), q4 = q8;
  q8.ftype = LLAMA_FTYPE_MOSTLY_Q8_0;
  q4.ftype = LLAMA_FTYPE_MOSTLY_Q4_0;
  return written && !llama_model_quantize(f32_path, q8_path, &q8) && !llama_model_quantize(f32_path, q4_path, &q4);
}

// Tokens per second over `steps` single tokens, after a few to warm up. 0 if it fails.
double shim_generate(const char *path, int steps, int threads) {
  llama_model *model = llama_model_load_from_file(path, llama_model_default_params());
  auto options = llama_context_default_params();
  options.n_threads = options.n_threads_batch = threads;
  llama_context *context = model ? llama_init_from_model(model, options) : nullptr;
  auto start = std::chrono::steady_clock::now();
  bool ok = context;
  for (llama_token token = 0; ok && token < 5 + steps; ++token) {
    if (token == 5) start = std::chrono::steady_clock::now();
    ok = !llama_decode(context, llama_batch_get_one(&token, 1));
  }
  std::chrono::duration<double> seconds = std::chrono::steady_clock::now() - start;
  llama_free(context);
  llama_model_free(model);
  return ok ? steps / seconds.count() : 0;
}
}
