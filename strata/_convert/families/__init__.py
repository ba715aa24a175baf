"""What `convert` knows of each architecture. To add one, write a `Family` and list it here."""

from collections.abc import Mapping
from types import MappingProxyType

from strata._convert.families.base import Family
from strata._convert.families.bert import Bert, BertReranker
from strata._convert.families.gemma import Gemma3, Gemma4
from strata._convert.families.glm import Deepseek2, Glm4Moe, GlmDsa
from strata._convert.families.gpt_oss import GptOss
from strata._convert.families.granitemoe import GraniteMoe
from strata._convert.families.llama import Idefics3, Llama, Mistral3, Mixtral
from strata._convert.families.minimax import MinimaxM2
from strata._convert.families.qwen import Qwen2, Qwen3, Qwen3Moe
from strata._convert.families.qwen3_pooling import qwen3_family
from strata._convert.families.qwen4exp import Qwen4Exp
from strata._convert.families.qwen35 import Qwen3Next, Qwen35, Qwen35Moe
from strata._convert.settings import Settings

# By the class that config.json names.
_FAMILIES: Mapping[str, type[Family]] = MappingProxyType(
    {
        "LlamaForCausalLM": Llama,
        "MistralForCausalLM": Llama,
        "Idefics3ForConditionalGeneration": Idefics3,
        "MixtralForCausalLM": Mixtral,
        "GraniteMoeForCausalLM": GraniteMoe,
        "Qwen2ForCausalLM": Qwen2,
        "Qwen3ForCausalLM": Qwen3,
        "Qwen3Model": Qwen3,
        "Qwen3MoeForCausalLM": Qwen3Moe,
        "Qwen3NextForCausalLM": Qwen3Next,
        "Qwen3_5ForCausalLM": Qwen35,
        "Qwen3_5ForConditionalGeneration": Qwen35,
        "Qwen3_5MoeForCausalLM": Qwen35Moe,
        "Qwen3_5MoeForConditionalGeneration": Qwen35Moe,
        "Glm4MoeForCausalLM": Glm4Moe,
        "Glm4MoeLiteForCausalLM": Deepseek2,
        "DeepseekV3ForCausalLM": Deepseek2,
        "GptOssForCausalLM": GptOss,
        "Gemma3ForCausalLM": Gemma3,
        "Gemma3ForConditionalGeneration": Gemma3,
        "Gemma4ForCausalLM": Gemma4,
        "Gemma4ForConditionalGeneration": Gemma4,
        "MiniMaxM2ForCausalLM": MinimaxM2,
        "Ministral3ForCausalLM": Mistral3,
        "Mistral3ForConditionalGeneration": Mistral3,
        "GlmMoeDsaForCausalLM": GlmDsa,
        "Qwen4ExpForCausalLM": Qwen4Exp,
        "Qwen4ExpForConditionalGeneration": Qwen4Exp,
        "BertModel": Bert,
        "BertForSequenceClassification": BertReranker,
    }
)


def find_family(config: Settings, model_name: str) -> type[Family]:
    if config.get("quantization_config"):
        quantization = config.section("quantization_config")
        if quantization.get("quant_method") not in ("fp8", "mxfp4"):
            raise config.error(
                "the weights are already quantized; convert the F32, F16, BF16 or FP8 checkpoint"
            )
        quantization.require(weight_block_size=[128, 128])
    match config.get("architectures"):
        case [str(name), *_] if name in _FAMILIES:
            return qwen3_family(config, model_name) if _FAMILIES[name] is Qwen3 else _FAMILIES[name]
        case other:
            raise config.error(f"the architecture {other} cannot be converted; {', '.join(_FAMILIES)} can")
