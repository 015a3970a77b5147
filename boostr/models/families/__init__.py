"""One file for each family, which says what sets it apart. Importing a file registers it."""

from boostr.models.families import (  # noqa: F401
    bamba,
    falcon_h1,
    gemma3,
    granite,
    granitemoehybrid,
    llama,
    mamba2,
    mistral,
    mixtral,
    nemotron_h,
    olmo2,
    phi3,
    qwen2,
    qwen3,
    qwen3_moe,
    smollm3,
)
