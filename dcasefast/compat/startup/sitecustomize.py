"""Patches a Python process as it starts. `compat.patch` puts this folder on PYTHONPATH."""

import importlib.machinery
import importlib.util
import os
import sys

# A program may also start another Python, which has no dcasefast or an older one.
if importlib.util.find_spec("dcasefast") and importlib.util.find_spec("dcasefast.compat.patching"):
    from dcasefast.compat import patching, usage

    patching.patch()
    usage.report_at_exit()

# This module hides the installation's own, which still has to run.
sys.path[:] = [folder for folder in sys.path if folder != os.path.dirname(__file__)]
_hidden = importlib.machinery.PathFinder.find_spec("sitecustomize")
if _hidden and _hidden.loader:
    sys.modules["sitecustomize"] = importlib.util.module_from_spec(_hidden)
    _hidden.loader.exec_module(sys.modules["sitecustomize"])
