"""`make soak`: mixed load and faults for a long time, with every answer checked."""
