"""scikit-build-core's backend, which also asks for NVIDIA's compiler if there is a driver and no nvcc."""

import os
import re

from nvcc import wheel_requirements
from scikit_build_core import build
from scikit_build_core.build import *  # noqa: F403

Settings = dict[str, str | list[str]] | None

_WITHOUT_CUDA = re.compile(r"\bDCASEFAST_CUDA(:BOOL)?=(OFF|0|NO|FALSE)\b", re.IGNORECASE)


def _compiler(settings: Settings) -> list[str]:
    options = [
        os.environ.get(name, "") for name in ("CMAKE_ARGS", "SKBUILD_CMAKE_ARGS", "SKBUILD_CMAKE_DEFINE")
    ]
    options += [f"{name}={value}" for name, value in (settings or {}).items()]
    return [] if _WITHOUT_CUDA.search(" ".join(options)) else wheel_requirements()


def get_requires_for_build_wheel(config_settings: Settings = None) -> list[str]:
    return build.get_requires_for_build_wheel(config_settings) + _compiler(config_settings)


def get_requires_for_build_editable(config_settings: Settings = None) -> list[str]:
    return build.get_requires_for_build_editable(config_settings) + _compiler(config_settings)
