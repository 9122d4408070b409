// Checks each function against plain loops, and each kind of misuse for its code and its message.
#include <math.h>
#include <omp.h>
#include <packmat.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define CHECK(condition) \
  if (!(condition)) fprintf(stderr, "line %d: %s\n%s\n", __LINE__, #condition, packmat_last_error()), exit(1)
#define OK(call) CHECK((call) == PACKMAT_STATUS_OK)
#define FAILS(status, words, call) CHECK((call) == PACKMAT_STATUS_##status && strstr(packmat_last_error(), words))

enum { EXPERTS = 3, ROWS = 96, COLS = 256, BATCH = 9, STRIDE = COLS + 5 };
static float w[EXPERTS * ROWS * COLS], x[BATCH * STRIDE], bias[ROWS], y[2 * BATCH * ROWS];
static const packmat_inputs inputs = {.values = x, .rows = BATCH, .cols = COLS, .stride = STRIDE};
static const packmat_results results = {.values = y, .rows = BATCH, .cols = ROWS};
static int regions;

static void run(void *count, packmat_work work, void *argument) {
  ++*(int *)count;
#pragma omp parallel num_threads(3)
  work(argument, omp_get_thread_num());
}

static double dot(const float *weights, int input) {
  double sum = 0;
  for (int col = 0; col < COLS; col++) sum += (double)weights[col] * x[input * STRIDE + col];
  return sum;
}

static void dense_products(packmat_engine *engine) {
  static float decoded[ROWS * COLS];
  uint32_t all_rows[ROWS];
  for (int row = 0; row < ROWS; row++) all_rows[row] = row;
  const char *codecs[] = {"f32", "bf16", "i8", "nuq", "tcq4", "q4_k"};
  for (int codec = 0; codec < 6; codec++) {
    packmat_weights *weights;
    OK(packmat_weights_encode(codecs[codec], w, 1, ROWS, COLS, &weights));
    OK(packmat_weights_decode_rows(weights, all_rows, ROWS, decoded));
    for (int at = 0; at < ROWS * COLS; at++) CHECK(fabs(decoded[at] - w[at]) < 0.2);

    packmat_product products[] = {
        {weights, results, .activation = PACKMAT_RELU, .bias = bias, .bias_count = ROWS},
        {weights, {y + BATCH * ROWS, BATCH, ROWS}, .precision = PACKMAT_INT8, .adds = 1},
    };
    for (int at = 0; at < 2 * BATCH * ROWS; at++) y[at] = 100;
    OK(packmat_multiply(engine, &inputs, products, 2));
    for (int at = 0; at < BATCH * ROWS; at++) {
      double sum = dot(decoded + at % ROWS * COLS, at / ROWS);
      CHECK(fabs(y[at] - fmax(0, sum + bias[at % ROWS])) < 1e-4);
      CHECK(fabs(y[BATCH * ROWS + at] - 100 - sum) < 0.1);
    }
    packmat_weights_free(weights);
  }
}

static void routed_product(packmat_engine *engine) {
  uint32_t choices[2 * BATCH];
  for (int at = 0; at < 2 * BATCH; at++) choices[at] = at * at % EXPERTS + at % 2;
  packmat_weights *stack;
  OK(packmat_weights_view("F32", w, sizeof w, EXPERTS, ROWS, COLS, 0, &stack));
  packmat_product product = {stack, {y, 2 * BATCH, ROWS}};
  OK(packmat_multiply_routed(engine, &inputs, choices, BATCH, 2, &product));
  for (int at = 0; at < 2 * BATCH * ROWS; at++)
    CHECK(fabs(y[at] - dot(w + (choices[at / ROWS] * ROWS + at % ROWS) * COLS, at / ROWS / 2)) < 1e-4);

  FAILS(INVALID, "routed", packmat_multiply(engine, &inputs, &product, 1));
  FAILS(INVALID, "choices is null", packmat_multiply_routed(engine, &inputs, NULL, BATCH, 2, &product));
  choices[3] = EXPERTS;
  FAILS(INVALID, "expert 3", packmat_multiply_routed(engine, &inputs, choices, BATCH, 2, &product));
  packmat_weights_free(stack);
}

static void short_floats_and_strided_weights(packmat_engine *engine) {
  const uint16_t f16_weights[] = {0x3c00, 0x4000, 0xffff, 0x4200, 0x4400}, bf16_x[] = {0x3f80, 0x4000};
  uint16_t f16_y[2];
  packmat_weights *weights;
  OK(packmat_weights_view("f16", f16_weights, sizeof f16_weights, 1, 2, 2, 6, &weights));
  packmat_product product = {weights, {f16_y, 1, 2, .float_type = PACKMAT_F16}};
  OK(packmat_multiply(engine, &(packmat_inputs){bf16_x, 1, 2, .float_type = PACKMAT_BF16}, &product, 1));
  // 1·1 + 2·2 is 5, and 3·1 + 4·2 is 11.
  CHECK(f16_y[0] == 0x4500 && f16_y[1] == 0x4980);
  packmat_weights_free(weights);
}

static void files(packmat_engine *engine) {
  packmat_model *model;
  packmat_weights *stack;
  packmat_tensor_info info;
  size_t count, rows, cols;
  OK(packmat_pack("model.sbs", "model.gguf", "q8_0", NULL));
  OK(packmat_model_open("model.gguf", &model));
  OK(packmat_model_tensor_count(model, &count));
  OK(packmat_model_tensor(model, 0, &info));
  CHECK(count == 2 && !strcmp(info.type_name, "q8_0") && info.rank == 2 && info.stored_bytes == 64 * 8 * 34);
  static float values[64 * 256];
  OK(packmat_model_read(model, "up.weight", values, 64 * 256));
  CHECK(fabs(values[64 * 256 - 1] + 64) < 0.1);

  FAILS(INVALID, "room for 5", packmat_model_read(model, "up.weight", values, 5));
  FAILS(INVALID, "tensor 2", packmat_model_tensor(model, 2, &info));
  FAILS(NOT_FOUND, "down.weight", packmat_model_weights(model, "down.weight", &stack));
  FAILS(INVALID, "UTF-8", packmat_model_weights(model, "\xff", &stack));
  FAILS(INVALID, "up.weight", packmat_model_experts(model, "up.weight", &stack));
  FAILS(IO, "missing.sbs", packmat_model_open("missing.sbs", &model));
  FAILS(INVALID, "one of the inputs", packmat_pack("model.gguf", "model.sbs", NULL, "model.sbs"));
  OK(packmat_pack("model.sbs", "again.sbs", NULL, NULL));
  OK(packmat_pack("again.sbs", "again.sbs", "f16", NULL));
  FAILS(INVALID, "q9", packmat_pack("model.sbs", "other.sbs", "q9", NULL));
  FAILS(IO, "missing", packmat_pack("model.sbs", "other.sbs", "tcq4", "missing"));
  FAILS(IO, "missing/other.sbs", packmat_pack("model.sbs", "missing/other.sbs", NULL, NULL));

  OK(packmat_model_experts(model, "experts.weight", &stack));
  packmat_model_close(model);
  OK(packmat_weights_shape(stack, &rows, &cols));
  CHECK(rows == 32 && cols == 256);
  packmat_product product = {stack, {y, 1, 32}};
  OK(packmat_multiply_routed(engine, &(packmat_inputs){values, 1, 256}, (uint32_t[]){1}, 1, 1, &product));
  CHECK(fabs(y[0] / (33 * 256) - 1) < 0.01);
  packmat_weights_free(stack);
}

static void misuse(packmat_engine *engine) {
  packmat_weights *weights;
  FAILS(INVALID, "q4_x", packmat_weights_view("q4_x", w, 18, 1, 1, 32, 0, &weights));
  FAILS(INVALID, "", packmat_weights_view("q4_0", w, 17, 1, 1, 32, 0, &weights));
  FAILS(INVALID, "0 experts", packmat_weights_view("f32", w, 0, 0, 1, 32, 0, &weights));
  FAILS(INVALID, "bytes is null", packmat_weights_view("q4_0", NULL, 18, 1, 1, 32, 0, &weights));
  FAILS(INVALID, "weights is null", packmat_weights_view("q4_0", w, 18, 1, 1, 32, 0, NULL));
  CHECK(packmat_weights_view("f32", w, sizeof w, SIZE_MAX, SIZE_MAX, SIZE_MAX, 0, &weights));
  FAILS(INVALID, "too large", packmat_weights_encode("i8", w, 1, SIZE_MAX, 2, &weights));
  FAILS(INVALID, "path is null", packmat_model_open(NULL, &(packmat_model *){0}));
  FAILS(INVALID, "model is null", packmat_model_tensor_count(NULL, &(size_t){0}));
  FAILS(INVALID, "need a run", packmat_engine_new(&(packmat_threads){.count = 2}, &engine));

  OK(packmat_weights_view("f32", w, ROWS * COLS * sizeof(float), 1, ROWS, COLS, 0, &weights));
  FAILS(INVALID, "row 96", packmat_weights_decode_rows(weights, (uint32_t[]){ROWS}, 1, y));
  y[0] = 7;
#define MISUSED(words, ...) FAILS(INVALID, words, packmat_multiply(engine, &inputs, &(packmat_product){__VA_ARGS__}, 1))
  MISUSED("weights is null", NULL, results);
  MISUSED("output is null", weights, {NULL, BATCH, ROWS});
  MISUSED("not aligned", weights, {(char *)y + 1, BATCH, ROWS});
  MISUSED("shape of the output", weights, {y, BATCH, ROWS - 1});
  MISUSED("too large", weights, {y, BATCH, ROWS, SIZE_MAX});
  MISUSED("", weights, {y, BATCH, ROWS, ROWS - 1});
  MISUSED("overlaps the input", weights, {x + 1, BATCH, ROWS});
  MISUSED("overlaps the weights", weights, {w, BATCH, ROWS});
  MISUSED("no type of floats", weights, {y, BATCH, ROWS, .float_type = 9});
  MISUSED("no precision", weights, results, .precision = 9);
  MISUSED("no activation", weights, results, .activation = 9);
  MISUSED("bias", weights, results, .bias = bias);
  MISUSED("bias is null", weights, results, .bias_count = ROWS);
  packmat_product twice[] = {{weights, results}, {weights, results}};
  FAILS(INVALID, "overlaps an output", packmat_multiply(engine, &inputs, twice, 2));
  FAILS(INVALID, "engine is null", packmat_multiply(NULL, &inputs, twice, 1));
  FAILS(INVALID, "inputs is null", packmat_multiply(engine, NULL, twice, 1));
  FAILS(INVALID, "shape of the input", packmat_multiply(engine, &(packmat_inputs){x, BATCH, 5}, twice, 1));
  CHECK(y[0] == 7);
  packmat_weights_free(weights);
}

// Two sequences, whose queries are the inputs and whose keys and narrower values are rows of the weights.
static void attention(packmat_engine *engine) {
  enum { HEADS = 4, LEN = COLS / HEADS, VALUE_LEN = 20, WIDTH = HEADS * VALUE_LEN };
  const float slopes[HEADS] = {0.5, 0.25, 0.125, 0}, sinks[HEADS] = {1, -1, 2, 0};
  packmat_attention both[2];
  for (int which = 0; which < 2; which++) {
    size_t tokens = which ? 200 : BATCH;
    both[which] = (packmat_attention){
        .queries = {x, BATCH, HEADS, LEN, STRIDE * sizeof(float)},
        .keys = {w, tokens, 2, LEN, COLS * sizeof(float)},
        .values = {w + 2 * LEN, tokens, 2, VALUE_LEN, COLS * sizeof(float), LEN * sizeof(float)},
        .results = {y + which * BATCH * WIDTH, BATCH, WIDTH},
        .causal = 1, .slopes = slopes, .sinks = sinks,
    };
  }
  OK(packmat_attend(engine, both, 2));
  for (int result = 0; result < 2 * BATCH * WIDTH; result++) {
    int query = result / WIDTH % BATCH, head = result % WIDTH / VALUE_LEN;
    int position = both[result / WIDTH / BATCH].keys.tokens - BATCH + query;
    double sum = 0, total = exp(sinks[head]);
    for (int token = 0; token <= position; token++) {
      const float *key = w + token * COLS + head / 2 * LEN;
      double score = -slopes[head] * (position - token);
      for (int at = 0; at < LEN; at++) score += key[at] * x[query * STRIDE + head * LEN + at] / sqrt(LEN);
      sum += exp(score) * key[2 * LEN + result % VALUE_LEN], total += exp(score);
    }
    CHECK(fabs(y[result] - sum / total) < 1e-5);
  }

  both[0].mask = (packmat_inputs){w, BATCH, 5};
  FAILS(INVALID, "shape of the mask", packmat_attend(engine, both, 1));
  both[1].results.values = w;
  FAILS(INVALID, "overlaps a key", packmat_attend(engine, both + 1, 1));
  both[1].keys.head_len = SIZE_MAX;
  FAILS(INVALID, "1 to 1024 numbers", packmat_attend(engine, both + 1, 1));
  both[1].queries.values = NULL;
  FAILS(INVALID, "a query is null", packmat_attend(engine, both + 1, 1));
}

int main(void) {
  for (int at = 0; at < EXPERTS * ROWS * COLS; at++) w[at] = rand() / (float)RAND_MAX - 0.5f;
  for (int at = 0; at < BATCH * STRIDE; at++) x[at] = rand() / (float)RAND_MAX - 0.5f;
  for (int at = 0; at < ROWS; at++) bias[at] = at % 5 - 2;
  const packmat_threads *threads[] = {NULL, &(packmat_threads){1}, &(packmat_threads){3, run, &regions}};
  for (int which = 0; which < 3; which++) {
    packmat_engine *engine;
    OK(packmat_engine_new(threads[which], &engine));
    dense_products(engine);
    routed_product(engine);
    short_floats_and_strided_weights(engine);
    attention(engine);
    files(engine);
    misuse(engine);
    packmat_engine_free(engine);
  }
  CHECK(regions > 0);
  packmat_model_close(NULL), packmat_weights_free(NULL), packmat_engine_free(NULL);
  puts("all passed");
}
