"""Serves a single GGUF file, llama.cpp's format.

`folder` converts the file's metadata into an ordinary model folder, which is all that the router
and the config's readers see. `weights` reads the tensors. Only it and `blocks` import torch.
"""
