"""NVIDIA's LocateAnything-3B on AWS Inferentia2 and Trainium: name things in words, get their boxes."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
