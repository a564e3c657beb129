"""A decoder layer and its blocks: attention, and a dense or expert MLP.

A block's constructor loads its weights. Its call makes only kernel calls, and the same ones for
every batch, so that `Kernels.record` can record it once and replay it.
"""
