"""Finds the file that holds a model's MTP head."""

_PUBLISHED = "unsloth/Qwen3.8-Flash-Next-GGUF:shared-Q8_0"


def head_advice(architecture: str) -> str:
    """Where to get a head."""
    if architecture != "qwen4exp":
        return f"strata runs none for the {architecture} architecture"
    return (
        f'for Qwen3.8-Flash-Next, pass mtp="{_PUBLISHED}" (or --mtp) to download one of 2.8 GB, '
        "or put an mtp-*.gguf from that repository's MTP folder beside the model"
    )
