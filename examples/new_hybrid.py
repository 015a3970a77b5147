"""A family of your own: Mamba2 beside sliding-window attention, then a mixture of experts."""

import sys

import boostr
from boostr.models import Config, Decoder, layers


class TandemConfig(Config):  # Config itself has vocab_size, hidden_size and num_hidden_layers
    heads: int = 4
    window: int = 16
    experts: int = 4
    router_aux_loss_coef: float = 0.01


@boostr.family("tandem")
def tandem(config: TandemConfig) -> Decoder:
    dim, heads, count = config.hidden_size, config.heads, config.experts
    rope = layers.Rope(layers.RopeConfig(head_dim=dim // heads))

    def block() -> layers.Block:
        mamba = layers.Mamba2Mixer(dim, heads, 2 * dim // heads, state_size=16)
        attention = layers.Attention(dim, heads, 1, dim // heads, rope, window=config.window)
        router, experts = layers.Router(dim, count, 2), layers.GatedMLP(dim, dim, experts=count)
        mixture = layers.MixtureOfExperts(router, experts)
        return layers.Block(
            layers.Branch(norm=layers.RMSNorm(dim, 1e-5), mamba=mamba).beside(attention=attention),
            layers.Branch(mlp_norm=layers.RMSNorm(dim, 1e-5), mlp=mixture),
        )

    blocks = [block() for _ in range(config.num_hidden_layers)]
    return Decoder(config, blocks, layers.RMSNorm(dim, 1e-5))


if __name__ == "__main__":
    folder = sys.argv[1] if len(sys.argv) > 1 else "tandem"
    text = list(b"A wrong answer is worth nothing at any speed.")
    sizes = {"vocab_size": 256, "hidden_size": 64, "num_hidden_layers": 2}
    model = boostr.from_config({"model_type": "tandem", **sizes})
    boostr.finetune(model, [{"input_ids": text}], folder, steps=40, lr=5e-3, overwrite=True)

    model = boostr.load(folder)
    cache = model.new_cache(1, len(text))
    done = boostr.generate(model, text[:7], cache=cache)
    print(bytes(text[:7] + done.tokens).decode(errors="replace"))
    print(f"{cache.replay.steps} steps were replayed")
