"""A mixer of your own in plain PyTorch: it is checked, trained from scratch, and then generates."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

import boostr
from boostr.models import Config, Decoder, State, Step, layers


@dataclass(eq=False)
class AverageState(State):
    average: Tensor  # [batch, dim]; the cache fills it with zeros


class GatedAverage(layers.Mixer):
    """A moving average of the tokens, in which each token chooses how much of it to replace."""

    packable = True  # it respects pads and documents, as boostr.check confirms

    def __init__(self, dim: int) -> None:
        super().__init__()
        self.in_proj, self.out_proj = nn.Linear(dim, 2 * dim), nn.Linear(dim, dim)

    def new_state(self, batch: int, max_length: int, dtype: torch.dtype) -> AverageState:
        return AverageState(torch.empty(batch, self.out_proj.in_features, dtype=dtype))

    def forward(self, x: Tensor, step: Step, state: AverageState | None) -> Tensor:
        gate, value = self.in_proj(x).chunk(2, -1)  # each is [batch, tokens, dim]
        share = gate.sigmoid()
        kept, added = 1 - share, share * value
        if step.seq_idx is not None:  # a packed document keeps nothing of the one before it
            kept = kept * (step.positions > 0)[..., None]
        if step.mask is not None:  # a pad leaves the average as it is
            real = step.mask[..., None]
            kept, added = torch.where(real, kept, 1), torch.where(real, added, 0)
        average, averages = torch.zeros_like(x[:, 0]) if state is None else state.average, []
        for token in range(x.shape[1]):
            averages.append(average := kept[:, token] * average + added[:, token])
        if state is not None:
            state.average.copy_(average)
        out: Tensor = self.out_proj(torch.stack(averages, 1))
        return out


@boostr.family("gated_average")
def gated_average(config: Config) -> Decoder:
    dim = config.hidden_size
    blocks = [
        layers.Block(
            layers.Branch(norm=layers.RMSNorm(dim, 1e-5), mixer=GatedAverage(dim)),
            layers.Branch(mlp_norm=layers.RMSNorm(dim, 1e-5), mlp=layers.GatedMLP(dim, 2 * dim)),
        )
        for _ in range(config.num_hidden_layers)
    ]
    return Decoder(config, blocks, layers.RMSNorm(dim, 1e-5))


if __name__ == "__main__":
    torch.manual_seed(0)
    sizes = {"vocab_size": 256, "hidden_size": 64, "num_hidden_layers": 2}
    model = boostr.from_config({"model_type": "gated_average", **sizes})
    boostr.check(model)  # delete either `if` about `step` above, and see what this says

    texts = [b"Rows do not see each other.", b"Pads change nothing at all."]
    rows = [{"input_ids": [*text]} for text in texts]
    boostr.finetune(model, rows, None, steps=60, lr=5e-3)
    for text in texts:
        done = boostr.generate(model, [*text[:4]], max_new_tokens=len(text) - 4)
        print(bytes(done.prompt_tokens + done.tokens).decode(errors="replace"))
