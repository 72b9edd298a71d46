"""Audio files, label sheets, the clip table and the feature store. Nothing here imports torch."""
