"""Runs an unmodified model on a batch, and hands its gradients to a consumer.

`problem` says what is asked, `scheduler` finds a way to run it, and `runner` ties them into a call.
"""
