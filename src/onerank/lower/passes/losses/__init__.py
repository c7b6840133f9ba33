"""Computes a head, its loss and their gradients some rows at a time.

`following` walks the ops that use the logits, and `rules` and `totals` restate each as `terms` of one `chunk`. The
other ops wait in a `window`. `chunking` then puts `loops` over the chunks between them.
"""
