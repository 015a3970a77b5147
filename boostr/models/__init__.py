"""The decoder, its cache, and one file for each family. `layers` has the parts."""

from boostr.models import families as _families  # noqa: F401  (registers them)
from boostr.models.cache import Cache
from boostr.models.config import Config
from boostr.models.decoder import Decoder
from boostr.models.output import Output
from boostr.models.state import JointState, State
from boostr.models.step import Step

__all__ = ["Cache", "Config", "Decoder", "JointState", "Output", "State", "Step"]
