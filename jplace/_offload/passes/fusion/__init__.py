"""Wraps the nodes around each large value in a loop, so that the value never exists whole.

sweep.py goes through the graph. For a node that ends a large value's life it has region.py follow
each of the node's indices, block.py size and cost those loops, wrap.py build the cheapest, and
hold.py plan that loop's bodies.
"""
