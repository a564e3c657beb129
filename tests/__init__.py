import os

import torch

# Without a GPU, Triton's kernels run in its interpreter. Set here, before anything imports it.
if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")
