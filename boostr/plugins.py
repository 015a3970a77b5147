"""Packages that register families and kernels, found by the entry-point group `boostr.plugins`."""

import functools
import warnings


@functools.cache
def load() -> None:
    """Import every plugin, once. A broken one only warns, since most models will not need it."""
    from importlib.metadata import entry_points

    for plugin in entry_points(group="boostr.plugins"):
        try:
            plugin.load()
        except Exception as error:
            warnings.warn(f"the plugin {plugin.name} does not load: {error!r}", stacklevel=2)
