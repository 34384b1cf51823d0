"""The order of `DataSampler`: sources interleaved by weight, each of them going through its pool in laps.

An *item* is a sample or, under a batch rule, a row of samples. The host keeps a *ledger* of where the run
stands, which changes only where a schedule does. Kernels turn that into the item at any position.
"""
