"""Everything that depends on the model: its files, config, weights and forward pass.

All model families share the one forward pass in `decoder`, whose blocks are in `layers`. To add a
family, start in `families`. The router imports `source`, `config`, `vocabulary` and `image_files`,
so those and the modules that they use must not import torch.
"""
