// Usage: head MODEL TOKEN...   Writes llama.cpp's logits as floats: the trunk's for each token, and then the
// MTP head's, whose row t joins token t with the trunk's hidden state at t - 1.
#include <cstdio>
#include <cstdlib>
#include <vector>

#include "llama.h"

int main(int argc, char** argv) {
  llama_backend_init();
  llama_model_params loading = llama_model_default_params();
  loading.load_mtp = true;
  llama_model* model = llama_model_load_from_file(argv[1], loading);
  if (!model) return 1;
  const size_t width = llama_model_n_embd(model), count = argc - 2;
  std::vector<float> hidden(width);  // zeros come before the first token
  for (const auto type : {LLAMA_CONTEXT_TYPE_DEFAULT, LLAMA_CONTEXT_TYPE_MTP}) {
    llama_context_params settings = llama_context_default_params();
    settings.ctx_type = type, settings.n_ctx = 512, settings.n_threads = settings.n_threads_batch = 1;
    settings.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_DISABLED;
    settings.type_k = settings.type_v = GGML_TYPE_F32;
    llama_context* context = llama_init_from_model(model, settings);
    if (!context) return 1;
    llama_set_embeddings_nextn(context, true, type == LLAMA_CONTEXT_TYPE_MTP);
    llama_batch_ext* batch = llama_batch_ext_init(context);
    for (llama_pos t = 0; t < llama_pos(count); ++t) {
      llama_batch_ext_add_token(batch, 0, std::atoi(argv[2 + t]));
      llama_batch_ext_set_pos(batch, t, &t);
      llama_batch_ext_set_output_logits(batch, t, true);
      if (type == LLAMA_CONTEXT_TYPE_MTP)
        llama_batch_ext_set_embd_state(batch, t, {&hidden[t * width], 1, width});
    }
    if (llama_process(context, LLAMA_PROCESS_TYPE_DECODE, batch)) return 1;
    for (size_t t = 0; t < count; ++t) {
      std::fwrite(llama_get_logits_ith(context, t), sizeof(float),
                  llama_vocab_n_tokens(llama_model_get_vocab(model)), stdout);
    }
    const float* rows = llama_get_embeddings_nextn(context);
    hidden.insert(hidden.end(), rows, rows + count * width);
  }
}
