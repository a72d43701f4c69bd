"""Runs an unmodified model on a batch, and hands each finished part to a consumer.

`problem` says what is asked, `scheduler` finds a way to run it, and `stored` is the consumer of
`per_sample_grad`. `runner` ties them into one call.
"""
