"""Masked neural networks on integer codes.

The model of Rabaey, De Boom and Demeester (2022), "the paper", is in `modules`, its
training objectives are in `strategies`, and `training` fits it to rows. `distillation`
fits a masked network to a Bayesian network instead.

Rows lie along the last axis of every tensor, which makes a softmax over two or three
states many times faster.
"""
