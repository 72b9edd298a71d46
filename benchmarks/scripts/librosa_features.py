"""The usual table of features for a classifier: python librosa_features.py FOLDER OUT.npy"""

import sys
import time
from pathlib import Path

import librosa
import numpy as np


def features(path):
    y, sr = librosa.load(path)
    mfcc = librosa.feature.mfcc(y=y, sr=sr, n_mfcc=20)
    rows = [
        librosa.power_to_db(librosa.feature.melspectrogram(y=y, sr=sr), ref=np.max),
        mfcc,
        librosa.feature.delta(mfcc),
        librosa.feature.chroma_stft(y=y, sr=sr),
        librosa.feature.spectral_centroid(y=y, sr=sr),
        librosa.feature.spectral_bandwidth(y=y, sr=sr),
        librosa.feature.spectral_rolloff(y=y, sr=sr),
        librosa.feature.spectral_contrast(y=y, sr=sr),
        librosa.feature.rms(y=y),
        librosa.feature.zero_crossing_rate(y),
    ]
    stacked = np.vstack(rows)
    return np.concatenate([stacked.mean(axis=1), stacked.std(axis=1)])


paths = sorted(Path(sys.argv[1]).glob("*.wav"))
features(paths[0])  # librosa imports its modules at the first call
start = time.perf_counter()
table = [features(path) for path in paths]
print((time.perf_counter() - start) / len(paths))
np.save(sys.argv[2], table)
