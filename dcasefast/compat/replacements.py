"""What `patch` replaces.

Each key is the peer's module that defines a function or a class. Under it, each function or method leads to
ours, as "module:name" within this package. Ours takes the same arguments, `self` included, and raises
`peers.Unsupported` to leave a call to the peer. Its module is imported at the first call.
"""

REPLACEMENTS = {
    "librosa.core.audio": {
        "load": "librosa.audio:load_plain",
        "resample": "librosa.audio:resample",
    },
    "librosa.core.constantq": {
        "__vqt_filter_fft": "librosa._constant_q:octave_filters",
    },
    "librosa.core.pitch": {
        "estimate_tuning": "librosa.pitch_classes:estimate_tuning",
    },
    "librosa.core.spectrum": {
        "stft": "librosa.spectrum:stft",
        "istft": "librosa.spectrum:istft",
        "_spectrogram": "librosa.spectrum:spectrogram",
        "power_to_db": "librosa.levels:power_to_db",
        "amplitude_to_db": "librosa.levels:amplitude_to_db",
        "pcen": "librosa.levels:pcen",
    },
    "librosa.decompose": {
        "hpss": "librosa.decompose:hpss",
    },
    "librosa.feature.spectral": {
        "melspectrogram": "librosa.feature:melspectrogram",
        "mfcc": "librosa.feature:mfcc",
        "chroma_stft": "librosa.pitch_classes:chroma_stft",
        "rms": "librosa.descriptors:rms",
        "spectral_bandwidth": "librosa.descriptors:spectral_bandwidth",
        "spectral_centroid": "librosa.descriptors:spectral_centroid",
        "spectral_contrast": "librosa.descriptors:spectral_contrast",
        "spectral_flatness": "librosa.descriptors:spectral_flatness",
        "spectral_rolloff": "librosa.descriptors:spectral_rolloff",
        "zero_crossing_rate": "librosa.descriptors:zero_crossing_rate",
    },
    "librosa.feature.utils": {
        "delta": "librosa.feature:delta",
    },
    "torchaudio": {
        "load": "torchaudio._loading:load_plain",
    },
    "torchaudio.functional.functional": {
        "resample": "torchaudio._resampling:resample",
        "_get_sinc_resample_kernel": "torchaudio._resampling:sinc_kernel",
    },
    "torchaudio.transforms._transforms": {
        "Resample.forward": "torchaudio._resampling:resample_forward",
        "Spectrogram.forward": "torchaudio.patched:spectrogram_forward",
        "MelSpectrogram.forward": "torchaudio.patched:mel_spectrogram_forward",
        "MFCC.forward": "torchaudio.patched:mfcc_forward",
    },
    "torchaudio.compliance.kaldi": {
        "spectrogram": "torchaudio.patched:kaldi_spectrogram",
        "fbank": "torchaudio.patched:kaldi_fbank",
        "mfcc": "torchaudio.patched:kaldi_mfcc",
    },
    "torchlibrosa.stft": {
        "Spectrogram.forward": "torchlibrosa:spectrogram_forward",
    },
    "transformers.models.whisper.feature_extraction_whisper": {
        "WhisperFeatureExtractor.__call__": "transformers.methods:whisper_call",
        "WhisperFeatureExtractor._torch_extract_fbank_features": "transformers.methods:whisper_features",
    },
    "transformers.models.audio_spectrogram_transformer.feature_extraction_audio_spectrogram_transformer": {
        "ASTFeatureExtractor._extract_fbank_features": "transformers.methods:ast_features",
    },
    "transformers.models.seamless_m4t.feature_extraction_seamless_m4t": {
        "SeamlessM4TFeatureExtractor._extract_fbank_features": "transformers.methods:seamless_features",
    },
    "transformers.models.clap.feature_extraction_clap": {
        "ClapFeatureExtractor._np_extract_fbank_features": "transformers.methods:clap_features",
    },
}
