"""The runtime on a Ray cluster.

Ray places and runs the work, and counts references. It has no priorities, so each process holds its
own tasks in order and keeps only a window of them inside Ray, and each actor has Headway's mailbox.
"""
