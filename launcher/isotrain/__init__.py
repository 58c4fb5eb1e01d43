"""Isotrain's whole public API. Names load on first use, so importing this imports no torch."""

import lazy_loader

from isotrain.support.version import __version__ as __version__

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
