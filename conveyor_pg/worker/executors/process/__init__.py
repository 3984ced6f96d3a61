"""Runs each call in a child process, which can be killed. Read the parts in this order:

pool       one child for each slot: which is ready, and when one is stopped or replaced
handle     one child, as the worker sees it
boot       a child's first lines, which tie its life to the worker's
channel    the messages between the two
plan       what a child is told as it starts
pickling   how it finds the application's handlers
jobs, errors, logs   how each of those crosses the channel

The child's own program is `worker/child.py`.
"""
