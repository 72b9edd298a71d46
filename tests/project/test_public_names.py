"""Every name that a released manual shows can be reached from `import dcasefast`, or imported."""

import pkgutil

import pytest

DOCUMENTED = {
    "dcasefast": [
        *("InputError", "InputWarning", "LogMelStream", "Recipe", "check", "create_model", "export"),
        *("extract", "get_num_threads", "import_panns", "load_audio", "load_model", "logmel"),
        *("pseudo_label", "report", "set_num_threads", "train", "train_chain", "train_task", "tune"),
    ],
    "dcasefast.compat.librosa": ["load", "stft", "power_to_db", "amplitude_to_db", "filters.mel"],
    "dcasefast.compat.librosa.feature": ["delta", "melspectrogram", "mfcc"],
    "dcasefast.compat.torchaudio": ["transforms.MelSpectrogram", "transforms.AmplitudeToDB"],
    "dcasefast.compat.torchlibrosa": ["Spectrogram", "LogmelFilterBank"],
    "dcasefast.data.audio": ["AudioReader"],
    "dcasefast.data.labels": ["read_labels"],
    "dcasefast.data.splits": ["assign_folds"],
    "dcasefast.data.store": ["FeatureStore", "FeatureStore.bank"],
    "dcasefast.data.synthetic": ["write_soundscapes"],
    "dcasefast.diagnostics": ["check_kernels", "time_kernels"],
    "dcasefast.distributed": ["is_leader", "joined"],
    "dcasefast.features": ["LogMelSettings", "foa_features"],
    "dcasefast.inference": ["Event", "Predictions", "Predictor", "Summary"],
    "dcasefast.metrics": ["Events", "Report", "evaluate", "event_scores", "lwlrap", "psds"],
    "dcasefast.models": ["list_models"],
    "dcasefast.models.base": ["Model"],
    "dcasefast.models.run": ["load_run"],
    "dcasefast.models.trunks": ["Trunk"],
    "dcasefast.nn": ["ConvBNReLUPool", "LogMel", "conv_chain", "conv_unit", "fuse", "fusion_report"],
    "dcasefast.ops.foa": ["foa_features"],
    "dcasefast.ops.host_memory": ["release"],
    "dcasefast.ops.mixup_batch": ["EXAMPLE", "Bank", "mixup_batch", "plan_tensor"],
    "dcasefast.ops.operator": ["operator"],
    "dcasefast.tasks": ["list_recipes"],
    "dcasefast.tasks.comparison": ["compare_tasks"],
    "dcasefast.tasks.kong": ["import_kong"],
    "dcasefast.tasks.task": ["Task"],
    "dcasefast.training.demo": ["run_demo"],
    # Users' pickled models name these modules.
    "dcasefast.features.plan": ["Plan"],
    "dcasefast.nn.fusion.modules": ["fuse"],
}


@pytest.mark.parametrize("module", DOCUMENTED)
def test_documented_names_exist(module):
    for name in DOCUMENTED[module]:
        assert pkgutil.resolve_name(f"{module}:{name}") is not None
