"""Wang's system for DCASE 2018 task 4: a tagger, its pseudo-labels, CRNNs and their ensembles."""
