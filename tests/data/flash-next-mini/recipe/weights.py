"""The model as transformers' modules, and its initial weights."""

import torch
from safetensors.torch import save_file

from recipe.config import CONFIG, EPS, GDN_V_HEADS, LAYERS, STREAMS, WIDTH


def transformers_modules():
    """Return the trunk and the MTP head. transformers has no such head, so its blocks are assembled here."""
    from transformers.models.qwen4_exp import modeling_qwen4_exp as hf

    config = hf.Qwen4ExpTextConfig(**CONFIG, attn_implementation="eager", experts_implementation="eager")
    head = torch.nn.ModuleDict(
        {
            "pre_fc_norm_embedding": hf.Qwen4ExpTextRMSNorm(WIDTH, eps=EPS),
            "pre_fc_norm_hidden": hf.Qwen4ExpTextRMSNorm(STREAMS * WIDTH, group_size=WIDTH, eps=EPS),
            "fc_embedding": torch.nn.Linear(WIDTH, WIDTH, bias=False),
            "fc_hidden": torch.nn.Linear(WIDTH, WIDTH, bias=False),
            "layers": torch.nn.ModuleList([hf.Qwen4ExpTextDecoderLayer(config, LAYERS - 1)]),
            "hyper_connection_mixer": hf.Qwen4ExpTextGatedResidual(config, use_combine=False),
        }
    )
    return hf.Qwen4ExpForCausalLM(config).eval(), head.eval()


def save_half(weights, path):
    save_file({k: v.detach().half() if v.is_floating_point() else v for k, v in weights.items()}, path)


def initial_weights():
    torch.manual_seed(0)
    trunk, head = transformers_modules()
    weights = {k: v.clone() for k, v in (trunk.state_dict() | head.state_dict(prefix="mtp.")).items()}
    for name, w in weights.items():
        if name.endswith("A_log"):
            w.copy_(torch.linspace(1, 8, GDN_V_HEADS).log())
        elif name.endswith("dt_bias"):
            w.copy_(torch.logspace(-2.5, -1, GDN_V_HEADS).expm1().log())
        elif name.endswith(("embed_tokens.weight", "ngram_embedding.weight", "linear_attn.conv1d.weight")):
            w.normal_(std=0.3)
        elif name.endswith(
            ("out_proj.weight", "o_proj.weight", "down_proj", "down_proj.weight", "ple.conv1d.weight")
        ):
            w.normal_(std=0.01)
        elif w.ndim > 1:
            w.normal_(std=0.6 * w.shape[-1] ** -0.5)
    return weights
