import os

import torch

# These variables set flags and keys, so one from the developer's shell would reach every command.
for name in [name for name in os.environ if name.startswith("PHASESPLIT_")]:
    del os.environ[name]

# Without a GPU, Triton's kernels run in its interpreter. Set here, before anything imports it.
if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")
