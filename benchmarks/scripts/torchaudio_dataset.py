"""One pass over a Dataset of log-mel spectrograms: python torchaudio_dataset.py FOLDER OUT.npy"""

import sys
import time
from pathlib import Path

import numpy as np
import torch
import torchaudio

RATE, SAMPLES = 16000, 160_000


class Clips(torch.utils.data.Dataset):
    def __init__(self, folder):
        self.paths = sorted(Path(folder).glob("*.wav"))
        self.mel = torchaudio.transforms.MelSpectrogram(RATE, n_fft=1024, hop_length=320, n_mels=64)
        self.to_db = torchaudio.transforms.AmplitudeToDB(top_db=80)

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        waveform, rate = torchaudio.load(self.paths[index])
        if rate != RATE:
            waveform = torchaudio.transforms.Resample(rate, RATE)(waveform)
        waveform = waveform.mean(dim=0, keepdim=True)[:, :SAMPLES]
        waveform = torch.nn.functional.pad(waveform, (0, SAMPLES - waveform.shape[1]))
        return self.to_db(self.mel(waveform))


clips = Clips(sys.argv[1])
clips[0]  # torchaudio imports its decoder at the first call
start = time.perf_counter()
batches = list(torch.utils.data.DataLoader(clips, batch_size=16))
print((time.perf_counter() - start) / len(clips))
np.save(sys.argv[2], torch.cat(batches).numpy())
