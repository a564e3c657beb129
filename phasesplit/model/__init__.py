"""Everything that depends on the model: its files, config, weights and forward pass.

All model families share the one forward pass in `decoder`. To add a family, start in `families`.
The router imports `source`, `config`, `vision_config`, `vocabulary` and `image_files`, so those
must not import torch.
"""
