"""The frozen scheme of windows and quotas, behind `CurriculumSampler`, `MixtureSampler` and the drop-in.

Rebuilding it from the blend's parts would change its indices, so it stays as it is.
"""
