// llama.cpp's quantization and generation of a whole model, behind a C interface.
#include <chrono>
#include <cstdio>

#include "llama.h"

static void quiet(ggml_log_level level, const char *text, void *) {
  if (level == GGML_LOG_LEVEL_ERROR) fputs(text, stderr);
}

extern "C" {

// Quantizes a model as llama.cpp's own tool does.
bool shim_quantize(const char *f32_path, const char *q8_path, const char *q4_path) {
  llama_log_set(quiet, nullptr);
  llama_backend_init();
  auto q8 = llama_model_quantize_default_params(), q4 = q8;
  q8.ftype = LLAMA_FTYPE_MOSTLY_Q8_0;
  q4.ftype = LLAMA_FTYPE_MOSTLY_Q4_0;
  return !llama_model_quantize(f32_path, q8_path, &q8) && !llama_model_quantize(f32_path, q4_path, &q4);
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
