// A whole model in llama.cpp or ik_llama.cpp, behind a C interface.
#include <cstdio>

#include "llama.h"

constexpr int MOST_SEQUENCES = 8;

static void quiet(ggml_log_level level, const char *text, void *) {
  if (level == GGML_LOG_LEVEL_ERROR) fputs(text, stderr);
}

static void start() {
  llama_log_set(quiet, nullptr);
  llama_backend_init();
}

extern "C" {

// Quantizes a model as the library's own tool does.
bool shim_quantize(const char *f32_path, const char *q8_path, const char *q4_path) {
  start();
  auto q8 = llama_model_quantize_default_params(), q4 = q8;
  q8.ftype = LLAMA_FTYPE_MOSTLY_Q8_0;
  q4.ftype = LLAMA_FTYPE_MOSTLY_Q4_0;
  return !llama_model_quantize(f32_path, q8_path, &q8) && !llama_model_quantize(f32_path, q4_path, &q4);
}

// Loads a model for the rest of the process, or gives null.
llama_context *shim_open(const char *path, int context_tokens, int threads, bool repack, bool flash_attention,
                         bool has_byte_cache) {
  start();
  auto loading = llama_model_default_params();
  auto running = llama_context_default_params();
  running.n_ctx = context_tokens;
  running.n_threads = running.n_threads_batch = threads;
  running.type_k = running.type_v = has_byte_cache ? GGML_TYPE_Q8_0 : GGML_TYPE_F16;
#ifdef IK
  loading.repack_tensors = repack;
  loading.use_mmap = !repack;
  running.n_seq_max = MOST_SEQUENCES;
  loading.flash_attn = running.flash_attn = flash_attention;
#else
  loading.use_extra_bufts = repack;
  running.flash_attn_type = flash_attention ? LLAMA_FLASH_ATTN_TYPE_ENABLED : LLAMA_FLASH_ATTN_TYPE_DISABLED;
#endif
  llama_model *model = llama_model_load_from_file(path, loading);
  return model ? llama_init_from_model(model, running) : nullptr;
}

// Reads tokens from `position` on, and gives the logits after the last, or null. Position 0 starts anew.
const float *shim_read(llama_context *context, llama_token *tokens, int count, int position) {
#ifdef IK
  if (position == 0) llama_kv_cache_clear(context);
  llama_batch batch = llama_batch_get_one(tokens, count, position, 0);
#else
  if (position == 0) llama_memory_clear(llama_get_memory(context), false);
  llama_batch batch = llama_batch_get_one(tokens, count);
#endif
  return llama_decode(context, batch) ? nullptr : llama_get_logits_ith(context, -1);
}

#ifdef IK
// Reads one token of each of `count` sequences. Position 0 starts anew.
bool shim_step(llama_context *context, const llama_token *tokens, int count, int position) {
  if (position == 0) llama_kv_cache_clear(context);
  llama_batch batch = llama_batch_init(count, 0, 1);
  batch.n_tokens = count;
  for (int sequence = 0; sequence < count; sequence++) {
    batch.token[sequence] = tokens[sequence];
    batch.pos[sequence] = position;
    batch.n_seq_id[sequence] = 1;
    batch.seq_id[sequence][0] = sequence;
    batch.logits[sequence] = true;
  }
  bool is_read = !llama_decode(context, batch);
  llama_synchronize(context);
  llama_batch_free(batch);
  return is_read;
}
#endif
}
