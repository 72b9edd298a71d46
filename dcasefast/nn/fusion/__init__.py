"""`fuse`: our operators in other people's models. It traces a forward method, rewrites it and guards it."""

from .modules import fuse
from .report import FusionReport, fusion_report

__all__ = ["FusionReport", "fuse", "fusion_report"]
