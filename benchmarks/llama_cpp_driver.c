/* Greedy decoding and quantising with llama.cpp, behind arguments that ctypes can pass.
   The settings are llama-bench's: the defaults, and a thread pool that outlives a call. */

#include <stdio.h>

#include "ggml-cpu.h"
#include "gguf.h"
#include "llama.h"

static struct llama_context *context;
static struct llama_batch_ext *batch;
static llama_pos position;
static int vocabulary;

static void log_errors(enum ggml_log_level level, const char *text, void *unused) {
    if (level == GGML_LOG_LEVEL_ERROR) fputs(text, stderr);
}

static void start(void) {
    llama_log_set(log_errors, NULL);
    llama_backend_init();
}

/* Stores every matrix as Q4_0. By default the embedding, which is also the head, gets more bits. */
int quantise(const char *source, const char *output) {
    start();
    llama_model_quantize_params options = llama_model_quantize_default_params();
    options.ftype = LLAMA_FTYPE_MOSTLY_Q4_0;
    options.pure = true;
    return llama_model_quantize(source, output, &options);
}

/* Gives the bytes of the file's tensors, or 0 if it fails. */
long open_model(const char *path, int threads, int capacity, int flash_attention) {
    start();
    struct llama_model *model = llama_model_load_from_file(path, llama_model_default_params());
    if (!model) return 0;
    struct llama_context_params options = llama_context_default_params();
    options.n_ctx = options.n_batch = capacity;
    options.n_threads = options.n_threads_batch = threads;
    options.flash_attn_type =
        flash_attention ? LLAMA_FLASH_ATTN_TYPE_ENABLED : LLAMA_FLASH_ATTN_TYPE_DISABLED;
    if (!(context = llama_init_from_model(model, options))) return 0;
    struct ggml_threadpool_params pool = ggml_threadpool_params_default(threads);
    llama_attach_threadpool(context, ggml_threadpool_new(&pool), NULL);
    batch = llama_batch_ext_init(context);
    vocabulary = llama_vocab_n_tokens(llama_model_get_vocab(model));

    /* The model's own count has a tied embedding twice, once it is repacked as the head. */
    struct gguf_context *file = gguf_init_from_file(path, (struct gguf_init_params){true, NULL});
    long bytes = 0;
    for (int n = 0; n < gguf_get_n_tensors(file); n++) bytes += gguf_get_tensor_size(file, n);
    gguf_free(file);
    return bytes;
}

void forget(void) {
    llama_memory_clear(llama_get_memory(context), false);
    position = 0;
}

/* Reads more tokens, and gives the likeliest next one, or -1 if it fails. */
int next_token(const llama_token *tokens, int count) {
    llama_batch_ext_clear(batch);
    for (int n = 0; n < count; n++, position++) {
        if (llama_batch_ext_add_token(batch, 0, tokens[n]) < 0) return -1;
        llama_batch_ext_set_pos(batch, n, &position);
    }
    llama_batch_ext_set_output_logits(batch, count - 1, true);
    if (llama_process(context, LLAMA_PROCESS_TYPE_DECODE, batch)) return -1;
    const float *logits = llama_get_logits_ith(context, -1);
    int best = 0;
    float highest = logits[0];
    for (int n = 1; n < vocabulary; n++)
        if (logits[n] > highest) highest = logits[best = n];
    return best;
}
