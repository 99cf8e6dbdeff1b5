"""Runs an image processor's own code without pixels, and keeps the torch calls that it would have made on them.

ghost   a tensor that has a shape and no content
shapes  what a torch call would return, without making it
tape    the calls, to be replayed: up to the last uint8 by a worker, and the rest on the trainer's device
run     a processor's call on ghosts, stopped before it tokenises
"""
