"""From a feature store to augmented batches on the device."""
