"""What `patch` replaces.

Each key is the peer's module that defines a function or a class. Under it, each function or method leads to
ours, as "module:name" within this package. Ours takes the same arguments, `self` included, and raises
`peers.Unsupported` to leave a call to the peer. Its module must not import the peer while it is imported.
"""

REPLACEMENTS = {
    "librosa.core.audio": {
        "load": "librosa.audio:load",
    },
    "librosa.core.spectrum": {
        "stft": "librosa.spectrum:stft",
        "power_to_db": "librosa.spectrum:power_to_db",
        "amplitude_to_db": "librosa.spectrum:amplitude_to_db",
    },
    "librosa.feature.spectral": {
        "melspectrogram": "librosa.feature:melspectrogram",
        "mfcc": "librosa.feature:mfcc",
    },
    "torchaudio.transforms._transforms": {
        "Spectrogram.forward": "torchaudio.patched:spectrogram_forward",
        "MelSpectrogram.forward": "torchaudio.patched:mel_spectrogram_forward",
        "MFCC.forward": "torchaudio.patched:mfcc_forward",
    },
    "torchlibrosa.stft": {
        "Spectrogram.forward": "torchlibrosa:spectrogram_forward",
    },
}
