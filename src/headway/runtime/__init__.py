"""Tasks, actors and objects, with Ray's programming model and Headway's urgency."""
