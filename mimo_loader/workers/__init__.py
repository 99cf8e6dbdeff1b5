"""Runs tasks ahead of the trainer, in order.

A `Pool` has a thread for each worker, and each thread drives one `Runner`: the thread itself, a
process, or an actor of the Ray service. Runners hold no state, so a lost one's task is just run again.
"""
