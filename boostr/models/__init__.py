"""The decoder, its cache, and one file for each family."""

from boostr.models import llama, mamba2
from boostr.models.cache import Cache
from boostr.models.decoder import Decoder
from boostr.models.output import Output

__all__ = ["Cache", "Decoder", "Output", "llama", "mamba2"]
