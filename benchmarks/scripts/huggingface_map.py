"""Prepares recordings for fine-tuning Whisper: python huggingface_map.py FOLDER OUT.npy"""

import sys
import time
from pathlib import Path

import datasets
import librosa
import numpy as np
from transformers import WhisperFeatureExtractor

extractor = WhisperFeatureExtractor()


def prepare(example):
    speech, rate = librosa.load(example["path"], sr=16000)
    example["input_features"] = extractor(speech, sampling_rate=rate).input_features[0]
    return example


files = datasets.Dataset.from_dict({"path": sorted(map(str, Path(sys.argv[1]).glob("*.wav")))})
files.select([0]).map(prepare)  # librosa imports its modules at the first call
start = time.perf_counter()
prepared = files.map(prepare)
print((time.perf_counter() - start) / len(files))
np.save(sys.argv[2], prepared.with_format("numpy")[:8]["input_features"])
