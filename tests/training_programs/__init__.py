"""Seeded training programs, each run plainly and compiled, and compared after every call.

`python tests/training_programs --help` has the longer mode. To draw something new, add an entry to a table in
`features.py`, or in `python_features.py` if it is about Python and not about tensors.
"""
