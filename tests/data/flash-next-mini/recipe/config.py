"""The model's shape, special tokens and chat template."""

NAME = "flash-next-mini"
BPE_SIZE = 4080
CONTROL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
MARKUP_TOKENS = ["<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>", "<think>", "</think>"]
END_OF_TEXT = BPE_SIZE
# Has to equal the pattern of the "qwen35" pre-tokenizer, which the GGUF names.
SPLIT_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}"
    r"| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)

VOCAB, WIDTH, LAYERS, STREAMS, MIX_RANK = 4096, 256, 4, 4, 32
Q_HEADS, KV_HEADS, HEAD, ROTARY, THETA = 4, 2, 256, 64, 1e7
GDN_K_HEADS, GDN_V_HEADS, GDN_HEAD, TAPS = 2, 4, 128, 4
INDEX_HEADS, INDEX_HEAD, BUDGET, BLOCK = 4, 128, 128, 4
EXPERTS, ACTIVE, EXPERT_WIDTH = 16, 4, 64
PLE_LAYER, NGRAM, NGRAM_HEADS, TABLE_SHARDS = 1, 3, 8, 4
EPS = 1e-6

CONFIG = {
    "architectures": ["Qwen4ExpForCausalLM"],
    "model_type": "qwen4_exp_text",
    "dtype": "float32",
    "vocab_size": VOCAB,
    "hidden_size": WIDTH,
    "num_hidden_layers": LAYERS,
    "layer_types": ["linear_attention"] * 3 + ["full_attention"],
    "full_attention_interval": 4,
    "max_position_embeddings": 32768,
    "hidden_act": "silu",
    "rms_norm_eps": EPS,
    "tie_word_embeddings": False,
    "eos_token_id": END_OF_TEXT,
    "hc_count": STREAMS,
    "hc_lowrank": MIX_RANK,
    "num_attention_heads": Q_HEADS,
    "num_key_value_heads": KV_HEADS,
    "head_dim": HEAD,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": THETA,
        "partial_rotary_factor": ROTARY / HEAD,
        "mrope_section": [11, 11, 10],
        "mrope_interleaved": True,
    },
    "indexer_n_heads": INDEX_HEADS,
    "indexer_kv_heads": 1,
    "indexer_head_dim": INDEX_HEAD,
    "indexer_budget": BUDGET,
    "indexer_compress_ratio": BLOCK,
    "linear_num_key_heads": GDN_K_HEADS,
    "linear_num_value_heads": GDN_V_HEADS,
    "linear_key_head_dim": GDN_HEAD,
    "linear_value_head_dim": GDN_HEAD,
    "linear_conv_kernel_dim": TAPS,
    "output_gate_type": "sigmoid",
    "num_experts": EXPERTS,
    "num_experts_per_tok": ACTIVE,
    "moe_intermediate_size": EXPERT_WIDTH,
    "shared_expert_intermediate_size": EXPERT_WIDTH,
    "ple_layer_ids": [PLE_LAYER + 1],
    "ple_embed_dim": WIDTH,
    "ple_conv_kernel_size": TAPS,
    "ngram_size": NGRAM,
    "heads_per_ngram": NGRAM_HEADS,
    "ngram_vocab_size_base": 900,
    "make_ngram_vocab_size_divisible_by": 128,
    "split_ngram_parts": TABLE_SHARDS,
    "mtp_num_hidden_layers": 1,
}
NGRAMS = f"model.layers.{PLE_LAYER}.ple.ple_embedding."
TABLE = NGRAMS + "ngram_embedding.weight"

CHAT_TEMPLATE = r"""
{%- if tools %}
    {{- '<|im_start|>system\nTools:\n' }}
    {%- for tool in tools %}{{- tool | tojson }}{{- '\n' }}{%- endfor %}
    {{- '<|im_end|>\n' }}
{%- endif %}
{%- for turn in messages %}
    {%- if turn.role == 'tool' %}
        {{- '<|im_start|>user\n<tool_response>\n' + turn.content + '\n</tool_response>' }}
    {%- elif turn.role == 'assistant' %}
        {{- '<|im_start|>assistant\n<think>\n' + (turn.reasoning_content or '') + '\n</think>\n\n' }}
        {{- turn.content or '' }}
        {%- for call in turn.tool_calls or [] %}
            {{- '<tool_call>\n<function=' + call.function.name + '>\n' }}
            {%- for key, value in call.function.arguments | items %}
                {{- '<parameter=' + key + '>\n' }}
                {{- value if value is string else value | tojson }}
                {{- '\n</parameter>\n' }}
            {%- endfor %}
            {{- '</function>\n</tool_call>' }}
        {%- endfor %}
    {%- else %}
        {{- '<|im_start|>' + turn.role + '\n' + turn.content }}
    {%- endif %}
    {{- '<|im_end|>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- '<|im_start|>assistant\n<think>\n' }}
    {%- if enable_thinking is defined and not enable_thinking %}{{- '\n</think>\n\n' }}{%- endif %}
{%- endif %}
""".strip()
