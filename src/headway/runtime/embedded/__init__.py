"""The runtime on one machine.

The program that starts it holds the *hub*, which schedules tasks and owns every shared object.
Each process's client talks to the hub, and straight to actors.
A *launcher* forks the workers, and cleans up if the program dies. The program replaces it if it
dies first.
"""
