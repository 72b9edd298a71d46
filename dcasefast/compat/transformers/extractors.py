"""The extractors. Loading, saving, padding and every argument are the installed transformers' own."""

import transformers

from . import methods


class WhisperFeatureExtractor(transformers.WhisperFeatureExtractor):
    """transformers' extractor for Whisper, with its arguments and results. Padding is not transformed.

    Example:
        >>> import numpy as np
        >>> extractor = WhisperFeatureExtractor()
        >>> extractor(np.zeros(16000), sampling_rate=16000).input_features.shape
        (1, 80, 3000)
    """

    __call__ = methods.whisper_call
    _torch_extract_fbank_features = methods.whisper_features


class ASTFeatureExtractor(transformers.ASTFeatureExtractor):
    """transformers' extractor for the Audio Spectrogram Transformer, with its arguments and results.

    Example:
        >>> import numpy as np
        >>> extractor = ASTFeatureExtractor()
        >>> extractor(np.zeros(16000), sampling_rate=16000, return_tensors="np").input_values.shape
        (1, 1024, 128)
    """

    _extract_fbank_features = methods.ast_features


class SeamlessM4TFeatureExtractor(transformers.SeamlessM4TFeatureExtractor):
    """transformers' extractor for SeamlessM4T and w2v-BERT, with its arguments and results.

    Example:
        >>> import numpy as np
        >>> extractor = SeamlessM4TFeatureExtractor()
        >>> extractor(np.zeros(16000), sampling_rate=16000).input_features.shape
        (1, 49, 160)
    """

    _extract_fbank_features = methods.seamless_features


class ClapFeatureExtractor(transformers.ClapFeatureExtractor):
    """transformers' extractor for CLAP, with its arguments and results. Padding zeros are not transformed.

    Example:
        >>> import numpy as np
        >>> extractor = ClapFeatureExtractor()
        >>> extractor(np.zeros(48000), sampling_rate=48000, return_tensors="np").input_features.shape
        (1, 4, 1001, 64)
    """

    _np_extract_fbank_features = methods.clap_features
